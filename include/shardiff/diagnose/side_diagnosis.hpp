#pragma once

#include "shardiff/diagnose/own_norms.hpp"

namespace shardiff {

// One side's standing on one result.
struct Outcome {
  SideError error;
  std::optional<Finding> finding;
  bool unexplained = false;

  [[nodiscard]] bool faulty() const {
    return unexplained || (finding && is_fault(verdict_of(finding->cause)));
  }
};

// What one side has shown so far.
struct SideRecord {
  const Side* side;
  const char* name;
  std::map<std::string, Outcome> outcomes;
  std::set<Cause> causes;
  // Where no norm was saved: the first clipped gradient that was diagnosed, and the norms that it
  // implies. Others that follow the same norms need no diagnosis of their own.
  std::optional<std::pair<std::string, NormsByRank>> implied_norms{};

  // Null if the result could not be judged.
  [[nodiscard]] const Outcome* outcome_of(const Role& result) const {
    const auto found = outcomes.find(result.name);
    return found == outcomes.end() ? nullptr : &found->second;
  }
};

// Accepts, explains or locates one side's result. `scores` are those of its copies under the strict
// model, and `counterpart` is the unsharded result.
[[nodiscard]] Outcome diagnose(SideRecord& record, const Role& role, const Standard& standard,
                               const Tensor& counterpart, const std::vector<Score>& scores,
                               const JudgeOptions& options);

}  // namespace shardiff
