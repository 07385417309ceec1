#pragma once

#include "shardiff/judge/compare.hpp"
#include "shardiff/judge/judgement.hpp"
#include "shardiff/ops/clip/logged_norms.hpp"
#include "shardiff/ops/execution.hpp"
#include "shardiff/ops/linear/algorithm_classes.hpp"
#include "shardiff/report/report.hpp"

// Judgements as the fields of a report.
namespace shardiff {

// Each sets the verdict, the causes and the body, and returns the body for further fields.
JudgedBody& add_judgement(Report& report, const Judgement& judgement, bool by_layer);
JudgedBody& add_step(Report& report, const StepJudgement& step);
void add_comparison(Report& report, const Comparison& comparison);
AlgorithmsBody& add_algorithms(Report& report, const AlgorithmStudy& study);
NormsBody& add_norms(Report& report, const NormsJudgement& judgement);

// Statistics are cut to a few digits: the rest would only differ from one processor to the next.
[[nodiscard]] double figure(double value);
[[nodiscard]] std::optional<double> figure(const std::optional<double>& value);

[[nodiscard]] GemmEntry gemm_entry(const GemmRecord& gemm, std::string side);

}  // namespace shardiff
