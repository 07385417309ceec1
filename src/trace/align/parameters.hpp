#pragma once

#include "../culprit.hpp"
#include "shards.hpp"

// Parameters and buffers at the start: whether they agree, and how the ranks share them.
namespace shardiff {

struct SharedParameter {
  std::string name;
  std::string first_name;  // the same for all names of a tied parameter
  bool is_buffer = false;
  Whole reference;
  Whole candidate;
  bool adds_up = false;     // the pieces are as large as the whole, apart from padding with zeros
  bool same_order = false;  // each rank has all of it, as the reference has
  // A buffer of another size need be no shard. If it is a wrong one, a result shows that.
  bool may_follow_batch = false;
  EndComparison comparison{};
};

struct Starts {
  std::vector<SharedParameter> shared;
  std::array<Strings, 2> unpaired;  // parameters that only one side has
  Index total = 0;                  // of the reference's parameters
};

[[nodiscard]] Starts compare_starts(const StepGraph& reference, const ShardIndex& in_reference,
                                    const ShardIndex& in_candidate,
                                    const std::function<bool(const std::string&)>& is_wanted);

}  // namespace shardiff
