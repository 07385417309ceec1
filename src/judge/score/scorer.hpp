#pragma once

#include "tally.hpp"

namespace shardiff {

// Gathers one subject's tallies, for the whole tensor and for each shard, and applies the tests.
class Scorer {
 public:
  Scorer(const Reference& reference, const Subject& subject, bool locate);

  void add(std::size_t shard, const Tally& part);
  [[nodiscard]] double max_z2() const { return total_.max_z2.value; }
  // `samples` are of the reference. `seen_whole` is false if only some tiles were tallied.
  [[nodiscard]] Score finish(const std::vector<double>& samples, bool seen_whole);

 private:
  struct Tested {
    double slope;
    double rms_limit;
    Excess excess;
    double power;
  };

  void describe(double independent);
  [[nodiscard]] double found_in_element(double clearness, bool shows_spread) const;
  [[nodiscard]] Tested tested(const Tally& tally, double independent,
                              double shared_roundings) const;
  void test_shards();
  void state_power_in_parts();

  const Reference& reference_;
  const Subject& subject_;
  Tally total_;
  std::vector<Tally> shards_;
  Score score_;
};

}  // namespace shardiff
