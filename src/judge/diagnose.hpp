#pragma once

#include "shardiff/judge/hypotheses.hpp"

namespace shardiff {

// What one side has shown so far.
struct SideRecord {
  const Side* side;
  const char* name;
  std::map<std::string, Diagnosis> diagnoses;
  std::set<Cause> causes;
  // Where the result that others follow was not saved: the first of them that was diagnosed, and
  // the values that it implies. Those that fit the same values need no diagnosis of their own.
  std::optional<std::pair<std::string, ValuesByRank>> implied{};

  // Null if the result could not be judged.
  [[nodiscard]] const Diagnosis* diagnosis_of(const Role& result) const {
    const auto found = diagnoses.find(result.name);
    return found == diagnoses.end() ? nullptr : &found->second;
  }
};

// Accepts, explains or locates one side's result. `scores` are those of its copies under the strict
// model, and `counterpart` is the unsharded result.
[[nodiscard]] Diagnosis diagnose(SideRecord& record, const Role& role, const Standard& standard,
                                 const Tensor& counterpart, const std::vector<Score>& scores,
                                 const JudgeOptions& options);

}  // namespace shardiff
