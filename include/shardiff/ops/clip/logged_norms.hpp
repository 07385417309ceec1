#pragma once

#include "shardiff/backend/kernels/styles.hpp"
#include "shardiff/judge/judgement.hpp"

namespace shardiff {

// Two gradient norms from logs, with nothing else known.
struct LoggedNorms {
  std::string expected;  // as printed, since the digits that were dropped are an error too
  std::string actual;
  Index ranks;
  DType dtype;
  Index elements;  // of the largest gradient
  NormType type;
};

struct NormsJudgement {
  Verdict verdict = Verdict::identical;
  double ratio = 1;
  double rounding_limit = 0;  // the largest |ratio - 1| that rounding explains
  // Faults that give this ratio. Two numbers cannot confirm one, so these are not causes.
  std::vector<Finding> candidates;
  std::optional<Missing> missing;
};

[[nodiscard]] NormsJudgement judge_logged_norms(const LoggedNorms& norms);

}  // namespace shardiff
