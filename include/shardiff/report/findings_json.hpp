#pragma once

#include "shardiff/config/json.hpp"
#include "shardiff/judge/compare.hpp"
#include "shardiff/judge/judgement.hpp"
#include "shardiff/ops/clip/logged_norms.hpp"
#include "shardiff/ops/execution.hpp"
#include "shardiff/ops/linear/algorithm_classes.hpp"

// Judgements as the fields of a report.
namespace shardiff {

void add_judgement(Json& report, const Judgement& judgement, bool by_layer);
void add_comparison(Json& report, const Comparison& comparison);
void add_algorithms(Json& report, const AlgorithmStudy& study);
void add_norms(Json& report, const NormsJudgement& judgement);

[[nodiscard]] Json gemm_json(const GemmRecord& gemm, std::string_view side);

}  // namespace shardiff
