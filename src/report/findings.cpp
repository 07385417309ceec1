#include "shardiff/report/findings.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "shardiff/report/privacy.hpp"

namespace shardiff {
namespace {

Outcome outcome_for(auto verdict) { return parse_word<Outcome>(word_for(verdict)); }

std::optional<std::string> unless_empty(const std::string& text) {
  return text.empty() ? std::nullopt : std::optional(text);
}

template <class From, class To>
std::vector<To> entries_of(const std::vector<From>& items, To (*entry_of)(const From&)) {
  std::vector<To> entries(items.size());
  std::ranges::transform(items, entries.begin(), entry_of);
  return entries;
}

std::optional<Shape> position_of(Index at, const Shape& shape) {
  return at < 0 ? std::nullopt : std::optional(unravel(at, shape));
}

std::optional<double> value_of(const Greatest& greatest) {
  return greatest.at < 0 ? std::nullopt : std::optional(greatest.value);
}

std::vector<UlpBucket> ulp_buckets(const Difference& difference) {
  std::vector<UlpBucket> buckets;
  for (std::size_t bucket = 0; bucket < kUlpBuckets; ++bucket) {
    const std::uint64_t top = bucket < 64 ? std::uint64_t{1} << bucket : ~std::uint64_t{0};
    if (difference.ulp_histogram[bucket] > 0)
      buckets.push_back({top, difference.ulp_histogram[bucket]});
  }
  return buckets;
}

std::array<Index, 2> first_and_last(const Range& range) { return {range.begin, range.end() - 1}; }

LocationEntry location_entry(const Location& place) {
  return {place.elements,
          place.ranks,
          entries_of(place.rows, first_and_last),
          entries_of(place.cols, first_and_last),
          place.text,
          place.observed};
}

std::optional<ErrorEntry> error_entry(const std::optional<Diagnosis>& diagnosis,
                                      const Shape& shape) {
  if (!diagnosis) return std::nullopt;
  const Score& score = diagnosis->score;
  ErrorEntry entry{.rms_sigmas = figure(score.rms),
                   .max_sigmas = figure(score.max.value),
                   .max_at = position_of(score.max.at, diagnosis->shape.value_or(shape)),
                   .slope = figure(score.slope),
                   .detects = figure(score.power.whole),
                   .detects_in = PowerEntry{figure(score.power.shard), figure(score.power.row),
                                            figure(score.power.element)},
                   .judged = score.judged,
                   .proven = diagnosis->proven};
  if (const auto& strict = diagnosis->strict)
    entry.strict = {figure(strict->rms), figure(strict->max.value)};
  if (diagnosis->location) entry.location = location_entry(*diagnosis->location);
  return entry;
}

MapEntry map_entry(const DifferenceMap& map) {
  double largest = 0;
  for (const double rms : map.rms) largest = std::isfinite(rms) ? std::max(largest, rms) : largest;
  Strings rows(map.rows);
  for (Index i = 0; const double rms : map.rms) {
    const double level = rms == 0 ? 0 : std::ceil(9 * rms / largest);
    rows[i++ / map.cols] +=
        std::isfinite(rms) ? static_cast<char>('0' + std::min(level, 9.0)) : 'x';
  }
  return {rows, figure(largest), map.row_cuts, map.col_cuts};
}

std::string other_dtype(const TensorJudgement& tensor) {
  return tensor.sharded_dtype == tensor.dtype ? "" : std::string(name_of(tensor.sharded_dtype));
}

TensorEntry tensor_entry(const TensorJudgement& tensor, Outcome verdict) {
  TensorEntry entry{tensor.name, std::string(name_of(tensor.dtype)), tensor.shape, verdict};
  const Difference& d = tensor.difference;
  if (d.expected_hash.empty()) return entry;
  entry.layout = tensor.layout;
  entry.hash = {d.expected_hash, d.actual_hash};
  entry.bitwise = {d.different, position_of(d.first_at, tensor.shape), d.max_abs.value, d.max_ulps,
                   ulp_buckets(d)};
  entry.tolerance = {.rtol = d.tolerance.rtol,
                     .atol = d.tolerance.atol,
                     .mismatched = d.mismatched,
                     .max_abs = value_of(d.mismatch_abs),
                     .max_abs_at = position_of(d.mismatch_abs.at, tensor.shape),
                     .max_rel = value_of(d.mismatch_rel),
                     .max_rel_at = position_of(d.mismatch_rel.at, tensor.shape)};
  if (tensor.map) entry.map = map_entry(*tensor.map);
  return entry;
}

JudgedEntry judged_entry(const TensorJudgement& tensor, bool by_layer) {
  return {tensor_entry(tensor, outcome_for(tensor.verdict)),
          other_dtype(tensor),
          tensor.is_result ? "result" : "operand",
          by_layer ? std::optional(tensor.layer) : std::nullopt,
          tensor.inherited,
          {error_entry(tensor.unsharded, tensor.shape), error_entry(tensor.sharded, tensor.shape)},
          tensor.suggested};
}

CauseEntry cause_entry(const Finding& finding) {
  const std::string usual(remedy_for(finding.cause));
  return {.name = word_for(finding.cause),
          .verdict = outcome_for(verdict_of(finding.cause)),
          .basis = word_for(finding.rests_on()),
          .evidence = finding.evidence,
          .fit = finding.fit,
          .remedy = finding.remedy.empty() ? usual : finding.remedy,
          .tensor = finding.tensors.empty() ? "" : finding.tensors.front(),
          .tensors = finding.tensors,
          .side = finding.side,
          .layer = finding.layer,
          .allowed = finding.allowed};
}

LayerEntry layer_entry(const LayerSummary& layer) {
  return {layer.name,
          layer.formula,
          outcome_for(layer.verdict),
          layer.inherited,
          figure(layer.input_difference),
          figure(layer.output_difference)};
}

ClassEntry class_entry(const AlgorithmClass& group) {
  ClassEntry entry{
      .hash = group.hash,
      .verdict = outcome_for(group.verdict),
      .rms_sigmas = figure(group.rms_sigmas),
      .best_us = figure(group.best_us),
      .narrow_partials = std::ranges::all_of(group.algorithms, &Algorithm::narrow_partials),
      .problems = group.problems,
      .schedule = group.simulated_as};
  for (const auto& algorithm : group.algorithms) entry.algorithms.push_back(algorithm.name);
  return entry;
}

StudiedGemm studied_gemm(const GemmStudy& gemm) {
  const Algorithm* chosen = gemm.chosen_algorithm();
  const GemmRecord record{"",     gemm.pass, gemm.m,
                          gemm.n, gemm.k,    chosen ? *chosen : Algorithm{gemm.chosen}};
  StudiedGemm entry{gemm_entry(record, gemm.side), unless_empty(gemm.heuristic),
                    entries_of(gemm.classes, class_entry), gemm.cut_off, gemm.refused};
  for (const auto& [name, reason] : gemm.failed)
    entry.failed.push_back({unless_empty(name), public_text(reason)});
  return entry;
}

}  // namespace

double figure(double value) { return to_real(fmt::format("{:.4g}", value)).value_or(value); }

std::optional<double> figure(const std::optional<double>& value) {
  return value ? std::optional(figure(*value)) : std::nullopt;
}

JudgedBody& add_judgement(Report& report, const Judgement& judgement, bool by_layer) {
  report.verdict = outcome_for(judgement.verdict);
  report.causes = entries_of(judgement.causes, cause_entry);
  report.missing = judgement.missing;
  add_notes(report, judgement.notes);
  auto& body = report.body.emplace<JudgedBody>();
  for (const auto& tensor : judgement.tensors)
    body.tensors.push_back(judged_entry(tensor, by_layer));
  body.shared_inaccuracies = std::ssize(judgement.shared_inaccuracies);
  if (!by_layer) return body;
  body.layers = entries_of(judgement.layers, layer_entry);
  body.first_different = judgement.first_different;
  body.first_faulty = judgement.first_faulty;
  if (const auto& jump = judgement.jump)
    body.jump = {unless_empty(jump->after), jump->before,     jump->tensor,        jump->phase,
                 figure(jump->from),        figure(jump->to), figure(jump->factor)};
  return body;
}

void add_comparison(Report& report, const Comparison& comparison) {
  report.verdict = outcome_for(comparison.verdict);
  report.causes = entries_of(comparison.causes, cause_entry);
  report.missing = comparison.missing;
  add_notes(report, comparison.notes);
  auto& body = report.body.emplace<ComparedBody>();
  body.expected_format = comparison.formats[0];
  body.actual_format = comparison.formats[1];
  body.only_expected = comparison.only_expected;
  body.only_actual = comparison.only_actual;
  body.unmatched = std::ssize(body.only_expected) + std::ssize(body.only_actual);
  for (const auto& [tensor, verdict, problem, actual_name, location] : comparison.tensors) {
    ComparedEntry entry{tensor_entry(tensor, outcome_for(verdict)), other_dtype(tensor), problem,
                        actual_name};
    if (location) entry.location = location_entry(*location);
    if (auto& hash = entry.hash)
      hash = {hash->unsharded, hash->sharded, hash->unsharded, hash->sharded};
    body.unmatched += problem.empty() ? 0 : 1;
    body.tensors.push_back(std::move(entry));
  }
}

GemmEntry gemm_entry(const GemmRecord& gemm, std::string side) {
  return {word_for(gemm.pass),
          std::move(side),
          gemm.m,
          gemm.n,
          gemm.k,
          gemm.algorithm.name,
          gemm.layer,
          gemm.algorithm.narrow_partials};
}

AlgorithmsBody& add_algorithms(Report& report, const AlgorithmStudy& study) {
  report.verdict = outcome_for(study.verdict);
  report.missing = study.missing;
  add_notes(report, study.notes);
  auto& body = report.body.emplace<AlgorithmsBody>();
  body.gemms = entries_of(study.gemms, studied_gemm);
  for (const auto& answer : study.answers) {
    body.answers.push_back({word_for(answer.pass), answer.split_sum, answer.same_class,
                            answer.compared, unless_empty(answer.algo), figure(answer.cost),
                            unless_empty(answer.nearby), answer.text});
    if (answer.same_class || !answer.compared) continue;
    const Finding finding{answer.split_sum ? Cause::split_sum : Cause::gemm_algorithm, answer.text};
    report.causes.push_back(cause_entry(finding.found_in("sharded", result_of(answer.pass))));
  }
  return body;
}

NormsBody& add_norms(Report& report, const NormsJudgement& judgement) {
  report.verdict = outcome_for(judgement.verdict);
  if (judgement.missing) report.missing = {*judgement.missing};
  auto& body = report.body.emplace<NormsBody>();
  body.norms = {judgement.ratio, figure(judgement.rounding_limit)};
  for (Finding candidate : judgement.candidates) {
    candidate.basis = Basis::allowed;  // two numbers cannot confirm one
    body.norms.candidates.push_back(cause_entry(candidate));
  }
  return body;
}

}  // namespace shardiff
