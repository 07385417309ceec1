#pragma once

#include "shardiff/config/json.hpp"
#include "shardiff/diagnose/algorithm_classes.hpp"
#include "shardiff/diagnose/compare.hpp"
#include "shardiff/diagnose/judgement.hpp"
#include "shardiff/diagnose/logged_norms.hpp"

// Judgements as the fields of a report.
namespace shardiff {

void add_judgement(Json& report, const Judgement& judgement, bool by_stage);
void add_comparison(Json& report, const Comparison& comparison);
void add_algorithms(Json& report, const AlgorithmStudy& study);
void add_norms(Json& report, const NormsJudgement& judgement);

[[nodiscard]] Json gemm_json(const GemmRecord& gemm, std::string_view side);

}  // namespace shardiff
