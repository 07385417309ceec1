#pragma once

#include "shardiff/trace/step_judgement.hpp"

namespace shardiff {

// The verdict that a fault gives by itself.
[[nodiscard]] Verdict verdict_of(const StepFault& fault);

[[nodiscard]] bool is_allowed(const JudgeOptions& options, Cause cause);

// Sets the verdict and the sensitivity from the results, the faults and the gaps.
void decide(StepJudgement& judgement, const JudgeOptions& options,
            std::optional<double> sensitivity = {});

[[nodiscard]] bool has_other_bits(const StepJudgement& judgement);

}  // namespace shardiff
