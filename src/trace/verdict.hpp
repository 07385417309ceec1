#pragma once

#include "shardiff/trace/step_judgement.hpp"

namespace shardiff {

// The verdict that a fault gives by itself.
[[nodiscard]] Verdict verdict_of(const StepFault& fault);

// Sets the verdict from the results, the faults and the gaps.
void decide(StepJudgement& judgement, const JudgeOptions& options);

}  // namespace shardiff
