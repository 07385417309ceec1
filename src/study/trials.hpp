#pragma once

#include "shardiff/judge/judgement.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {

// Wilson's 95% interval for a rate.
[[nodiscard]] std::pair<double, double> confidence_interval(Index events, Index trials);

// How the seeds of --trials fare.
class Trials {
 public:
  void add(const Judgement& judgement, Index seed);
  // One tolerance must hold on every seed that was seen.
  void widen_suggestions(Judgement& judgement) const;
  [[nodiscard]] TrialsEntry entry(Index reported_seed) const;

 private:
  void widen(const std::string& name, const Suggestion& next);

  Index count_ = 0;
  Index bits_differ_ = 0;
  Index failed_ = 0;
  Index faulty_ = 0;
  Index by_rounding_ = 0;
  Index failing_seed_ = 0;
  std::map<std::string, Index> failures_;
  std::map<std::string, Suggestion> widest_;
};

}  // namespace shardiff
