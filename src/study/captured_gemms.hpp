#pragma once

#include "shardiff/report/report.hpp"
#include "shardiff/trace/step_judgement.hpp"

namespace shardiff {

// If the bits first part in a GEMM: its shapes, the algorithms that cuBLASLt's logs in the two
// folders name, and the command that studies it.
void add_first_gemm(const StepGraph& reference, StepGraph& candidate, const StepJudgement& step,
                    const std::array<std::string, 2>& folders, Report& report);

}  // namespace shardiff
