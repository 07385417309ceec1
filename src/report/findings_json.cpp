#include "shardiff/report/findings_json.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "shardiff/config/causes.hpp"
#include "shardiff/report/privacy.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {
namespace {

// Statistics are cut to a few digits: the rest would only differ from one processor to the next.
Json figure(double value) {
  return json_number(to_real(fmt::format("{:.4g}", value)).value_or(value));
}

Json index_json(Index at, const Shape& shape) { return at < 0 ? Json() : Json(unravel(at, shape)); }

Json greatest_json(const Greatest& greatest) {
  return greatest.at < 0 ? Json() : json_number(greatest.value);
}

Json histogram_json(const Difference& difference) {
  Json buckets = Json::array();
  for (std::size_t bucket = 0; bucket < kUlpBuckets; ++bucket) {
    const std::uint64_t top = bucket < 64 ? std::uint64_t{1} << bucket : ~std::uint64_t{0};
    if (difference.ulp_histogram[bucket] > 0)
      buckets.push_back({{"up_to", top}, {"count", difference.ulp_histogram[bucket]}});
  }
  return buckets;
}

Json ranges_json(const std::vector<Range>& ranges) {
  Json list = Json::array();
  for (const Range range : ranges) list.push_back({range.begin, range.end() - 1});
  return list;
}

Json error_json(const Diagnosis& error, const Shape& shape) {
  const Score& score = error.score;
  Json json = {{"rms_sigmas", figure(score.rms)},
               {"max_sigmas", figure(score.max.value)},
               {"max_at", index_json(score.max.at, shape)},
               {"slope", figure(score.slope)},
               {"detects", figure(score.power.whole)},
               {"detects_in",
                {{"shard", figure(score.power.shard)},
                 {"row", figure(score.power.row)},
                 {"element", figure(score.power.element)}}},
               {"judged", score.judged},
               {"proven", error.proven}};
  if (error.strict) {
    json["strict"] = {{"rms_sigmas", figure(error.strict->rms)},
                      {"max_sigmas", figure(error.strict->max.value)}};
  }
  if (const auto& location = error.location) {
    json["location"] = {{"elements", location->elements},
                        {"ranks", location->ranks},
                        {"rows", ranges_json(location->rows)},
                        {"columns", ranges_json(location->cols)},
                        {"text", location->text},
                        {"observed", location->observed}};
  }
  return json;
}

// One digit a cell, from 0 for equal to 9 for the largest, keeps a report small.
Json map_json(const DifferenceMap& map) {
  double largest = 0;
  for (const double rms : map.rms) largest = std::isfinite(rms) ? std::max(largest, rms) : largest;
  Strings rows(map.rows);
  for (Index i = 0; const double rms : map.rms) {
    const double level = rms == 0 ? 0 : std::ceil(9 * rms / largest);
    rows[i++ / map.cols] +=
        std::isfinite(rms) ? static_cast<char>('0' + std::min(level, 9.0)) : 'x';
  }
  return {{"cells", rows},
          {"largest", figure(largest)},
          {"row_cuts", map.row_cuts},
          {"column_cuts", map.col_cuts}};
}

Json tensor_json(const TensorJudgement& tensor, const std::string& verdict, const char* first_side,
                 const char* second_side) {
  const Difference& d = tensor.difference;
  Json json = {{"name", tensor.name},
               {"dtype", name_of(tensor.dtype)},
               {"shape", tensor.shape},
               {"verdict", verdict}};
  if (tensor.sharded_dtype != tensor.dtype)
    json[fmt::format("{}_dtype", second_side)] = name_of(tensor.sharded_dtype);
  if (d.expected_hash.empty()) return json;
  json["layout"] = tensor.layout;
  json["hash"] = {{first_side, d.expected_hash}, {second_side, d.actual_hash}};
  json["bitwise"] = {{"different", d.different},
                     {"first_at", index_json(d.first_at, tensor.shape)},
                     {"max_abs", json_number(d.max_abs.value)},
                     {"max_ulps", d.max_ulps},
                     {"ulp_histogram", histogram_json(d)}};
  json["tolerance"] = {{"rtol", d.tolerance.rtol},
                       {"atol", d.tolerance.atol},
                       {"mismatched", d.mismatched},
                       {"max_abs", greatest_json(d.mismatch_abs)},
                       {"max_abs_at", index_json(d.mismatch_abs.at, tensor.shape)},
                       {"max_rel", greatest_json(d.mismatch_rel)},
                       {"max_rel_at", index_json(d.mismatch_rel.at, tensor.shape)}};
  if (tensor.map) json["map"] = map_json(*tensor.map);
  return json;
}

Json finding_json(const Finding& finding) {
  Json fit = Json::object();
  for (const auto& [key, value] : finding.fit) fit[key] = json_number(value);
  Json json = {{"name", word_for(finding.cause)},
               {"verdict", word_for(verdict_of(finding.cause))},
               {"basis", word_for(finding.rests_on())},
               {"evidence", finding.evidence},
               {"fit", fit}};
  if (const auto remedy = remedy_for(finding.cause); !remedy.empty())
    json["remedy"] = finding.remedy.empty() ? remedy : finding.remedy;
  return json;
}

Json cause_json(const Finding& cause) {
  Json json = finding_json(cause);
  json.update(
      {{"tensor", cause.tensors.front()}, {"tensors", cause.tensors}, {"side", cause.side}});
  if (!cause.layer.empty()) json["layer"] = cause.layer;
  if (cause.allowed) json["allowed"] = true;
  return json;
}

Json causes_json(const std::vector<Finding>& causes) {
  Json list = Json::array();
  for (const auto& cause : causes) list.push_back(cause_json(cause));
  return list;
}

void add_missing(Json& report, const std::vector<Missing>& missing) {
  for (const auto& [what, remedy] : missing)
    report["missing"].push_back({{"what", what}, {"remedy", remedy}});
}

Json optional_json(const auto& value) { return value ? Json(*value) : Json(); }

void add_layers(Json& report, const Judgement& judgement) {
  report["first_different"] = optional_json(judgement.first_different);
  report["first_faulty"] = optional_json(judgement.first_faulty);
  report["layers"] = Json::array();
  for (const auto& layer : judgement.layers) {
    report["layers"].push_back({{"name", layer.name},
                                {"kind", layer.formula},
                                {"verdict", word_for(layer.verdict)},
                                {"inherited", layer.inherited},
                                {"input_difference", figure(layer.input_difference)},
                                {"output_difference", figure(layer.output_difference)}});
  }
  if (const auto& jump = judgement.jump) {
    report["jump"] = {{"after", jump->after.empty() ? Json() : Json(jump->after)},
                      {"before", jump->before},
                      {"tensor", jump->tensor},
                      {"pass", word_for(jump->phase)},
                      {"from", figure(jump->from)},
                      {"to", figure(jump->to)}};
    if (jump->factor) report["jump"]["factor"] = figure(*jump->factor);
  }
}

Json class_json(const AlgorithmClass& group) {
  Json json = {
      {"hash", group.hash},
      {"verdict", word_for(group.verdict)},
      {"rms_sigmas", figure(group.rms_sigmas)},
      {"best_us", group.best_us ? figure(*group.best_us) : Json()},
      {"algorithms", Json::array()},
      {"narrow_partials", std::ranges::all_of(group.algorithms, &Algorithm::narrow_partials)},
      {"problems", group.problems}};
  for (const auto& algorithm : group.algorithms) json["algorithms"].push_back(algorithm.name);
  if (!group.simulated_as.empty()) json["schedule"] = group.simulated_as;
  return json;
}

}  // namespace

void add_judgement(Json& report, const Judgement& judgement, bool by_layer) {
  report["verdict"] = word_for(judgement.verdict);
  report["causes"] = causes_json(judgement.causes);
  if (by_layer) add_layers(report, judgement);
  for (const auto& tensor : judgement.tensors) {
    Json json = tensor_json(tensor, word_for(tensor.verdict), "unsharded", "sharded");
    json["role"] = tensor.is_result ? "result" : "operand";
    if (by_layer) json["layer"] = tensor.layer;
    if (tensor.inherited) json["inherited"] = true;
    json["error"] = {
        {"unsharded", tensor.unsharded ? error_json(*tensor.unsharded, tensor.shape) : Json()},
        {"sharded", tensor.sharded ? error_json(*tensor.sharded, tensor.shape) : Json()}};
    const auto& advice = tensor.suggested;
    json["suggested"] = advice ? Json{{"rtol", advice->rtol},
                                      {"atol", advice->atol},
                                      {"catches", json_number(advice->catches)}}
                               : Json();
    report["tensors"].push_back(std::move(json));
  }
  if (!report.contains("tensors")) report["tensors"] = Json::array();
  if (!judgement.shared_inaccuracies.empty())
    report["shared_inaccuracies"] = judgement.shared_inaccuracies.size();
  add_missing(report, judgement.missing);
  add_notes(report, judgement.notes);
}

void add_comparison(Json& report, const Comparison& comparison) {
  report["verdict"] = word_for(comparison.verdict);
  report["causes"] = causes_json(comparison.causes);
  std::size_t unmatched = comparison.only_expected.size() + comparison.only_actual.size();
  for (const auto& [tensor, verdict, problem] : comparison.tensors) {
    Json json = tensor_json(tensor, word_for(verdict), "expected", "actual");
    // Scripts that read `run` reports find the same keys here.
    if (json.contains("hash"))
      json["hash"].update({{"unsharded", tensor.difference.expected_hash},
                           {"sharded", tensor.difference.actual_hash}});
    if (!problem.empty()) {
      json["problem"] = problem;
      ++unmatched;
    }
    report["tensors"].push_back(std::move(json));
  }
  report["only_expected"] = comparison.only_expected;
  report["only_actual"] = comparison.only_actual;
  report["unmatched"] = unmatched;
  add_notes(report, comparison.notes);
}

Json gemm_json(const GemmRecord& gemm, std::string_view side) {
  Json json = {
      {"pass", word_for(gemm.pass)},  {"side", side}, {"m", gemm.m}, {"n", gemm.n}, {"k", gemm.k},
      {"chosen", gemm.algorithm.name}};
  if (!gemm.layer.empty()) json["layer"] = gemm.layer;
  if (gemm.algorithm.narrow_partials) json["narrow_partials"] = true;
  return json;
}

void add_algorithms(Json& report, const AlgorithmStudy& study) {
  report["verdict"] = word_for(study.verdict);
  report["causes"] = Json::array();
  for (const auto& gemm : study.gemms) {
    const Algorithm* chosen = gemm.chosen_algorithm();
    Json json = gemm_json(
        {"", gemm.pass, gemm.m, gemm.n, gemm.k, chosen ? *chosen : Algorithm{gemm.chosen}},
        gemm.side);
    json["heuristic"] = gemm.heuristic.empty() ? Json() : Json(gemm.heuristic);
    json["classes"] = Json::array();
    for (const auto& group : gemm.classes) json["classes"].push_back(class_json(group));
    json.update({{"cut_off", gemm.cut_off}, {"refused", gemm.refused}, {"failed", Json::array()}});
    for (const auto& [name, reason] : gemm.failed)
      json["failed"].push_back(
          {{"algorithm", name.empty() ? Json() : Json(name)}, {"reason", public_text(reason)}});
    report["gemms"].push_back(std::move(json));
  }
  for (const auto& answer : study.answers) {
    report["answers"].push_back({{"pass", word_for(answer.pass)},
                                 {"split_sum", answer.split_sum},
                                 {"same_class", answer.same_class},
                                 {"compared", answer.compared},
                                 {"algo", answer.algo.empty() ? Json() : Json(answer.algo)},
                                 {"cost", answer.cost ? figure(*answer.cost) : Json()},
                                 {"nearby", answer.nearby.empty() ? Json() : Json(answer.nearby)},
                                 {"text", answer.text}});
    if (answer.same_class || !answer.compared) continue;
    const Finding finding{answer.split_sum ? Cause::split_sum : Cause::gemm_algorithm, answer.text};
    report["causes"].push_back(cause_json(finding.found_in("sharded", result_of(answer.pass))));
  }
  add_missing(report, study.missing);
  add_notes(report, study.notes);
}

void add_norms(Json& report, const NormsJudgement& judgement) {
  report["verdict"] = word_for(judgement.verdict);
  report["causes"] = Json::array();
  report["norms"] = {{"ratio", json_number(judgement.ratio)},
                     {"rounding_limit", figure(judgement.rounding_limit)},
                     {"candidates", Json::array()}};
  for (Finding candidate : judgement.candidates) {
    candidate.basis = Basis::allowed;  // two numbers cannot confirm one
    report["norms"]["candidates"].push_back(finding_json(candidate));
  }
  if (judgement.verdict == Verdict::inconclusive)
    add_missing(report, {{"Both norms are zero",
                          "Take them after the backward pass, and before zero_grad()."}});
}

}  // namespace shardiff
