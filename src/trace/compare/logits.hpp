#pragma once

#include "shardiff/trace/step_judgement.hpp"
#include "status.hpp"

// What two runs whose logits agree make of them.
namespace shardiff {

// One token's logits on each side.
struct LogitsPair {
  std::array<const StepValue*, 2> values;
  std::array<Index, 2> rows;
  double limit;  // on their twins
};
[[nodiscard]] std::vector<LogitsPair> paired_logits(const Matcher& matcher);

// Log-probabilities are an end result where both sides take them. Adds that, and any remark.
[[nodiscard]] std::optional<StepFault> judge_distributions(const Matcher& matcher,
                                                           const std::vector<LogitsPair>& pairs,
                                                           StepJudgement& judgement);

// log_probability_gap.cpp
[[nodiscard]] std::optional<LogProbabilityGap> log_probability_gap(
    const Matcher& matcher, const std::vector<LogitsPair>& pairs);

}  // namespace shardiff
