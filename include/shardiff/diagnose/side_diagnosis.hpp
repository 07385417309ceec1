#pragma once

#include "shardiff/diagnose/side.hpp"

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
  std::vector<Cause> causes;
};

// Accepts, explains or locates one side's result. `scores` are those of its copies under the strict
// model, and `counterpart` is the unsharded result.
[[nodiscard]] Outcome diagnose(const SideRecord& record, const Role& role,
                               const Tensor& counterpart, const std::vector<Score>& scores,
                               const JudgeOptions& options);

}  // namespace shardiff
