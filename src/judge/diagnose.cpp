#include "diagnose.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "differences.hpp"
#include "hypotheses/explain.hpp"
#include "location.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/suspect.hpp"

namespace shardiff {
namespace {

Index worst_of(const std::vector<Score>& scores) {
  return std::ranges::max_element(scores, {},
                                  [](const Score& s) { return std::pair(!s.passes(), s.rms); }) -
         scores.begin();
}

void locate_error(const Suspect& suspect, Index copy, Index sample, Diagnosis& diagnosis) {
  Assumptions assumptions = suspect.assumed;
  assumptions.bound = true;
  assumptions.compute = coarser(suspect.lenient.partial, suspect.lenient.compute);
  const auto& [rank, tensor] = suspect.held.copies[copy];
  const Reference reference =
      in_shape_of(suspect.side.problem().reference(suspect.role.name, assumptions), tensor.shape());
  const Score located =
      score(reference, {{tensor, suspect.strict}}, {.sample = sample, .locate = true}).front();
  diagnosis.location = locate(located.outliers, suspect.held, rank, reference.shape);
  if (const Index shard = suspect.failed.worst_shard; located.outliers.count == 0 && shard >= 0) {
    Location& location = *diagnosis.location;
    location.ranks = {suspect.shards.ranks[shard]};
    location.text += fmt::format(", most of all on rank {}", location.ranks.front());
  }
  diagnosis.proven = located.outliers.beyond_bound > 0 && assumptions.compute != DType::fp64;
}

}  // namespace

std::optional<Diagnosis> follows_saved_values(const Suspect& suspect) {
  const auto saved = suspect.side.tensors.find(suspect.role.follows);
  if (saved == suspect.side.tensors.end()) return std::nullopt;
  ValuesByRank values;
  for (const auto& held : saved->second.chunks) values[held.rank] = held.tensor.at(0);
  const auto score = suspect.problem.formula->hypotheses().fits_followed(suspect, values);
  return score ? std::optional(Diagnosis{*score}) : std::nullopt;
}

Diagnosis diagnose(SideRecord& record, const Role& role, const Standard& standard,
                   const Tensor& counterpart, const std::vector<Score>& scores,
                   const JudgeOptions& options) {
  const Side& side = *record.side;
  const Index copy = worst_of(scores);
  Diagnosis diagnosis{scores[copy]};
  const bool agree = scores.size() == 1;
  if (scores[copy].passes() && agree && !could_hide_cause(scores[copy], standard)) return diagnosis;

  Suspect suspect(side, role, standard, counterpart, scores[copy], options.sample);
  suspect.known = record.causes;
  const Hypotheses& hypotheses = side.layer.formula->hypotheses();
  std::optional<Diagnosis> explanation = Diagnosis{scores[copy]};
  const auto upstream = record.diagnoses.find(role.follows);
  if (scores[copy].passes()) {
    if (auto hidden = hidden_cause(suspect)) explanation = hidden;
  } else if (const auto followed = upstream != record.diagnoses.end()
                                       ? follows_saved_values(suspect)
                                       : std::nullopt) {
    if (!upstream->second.faulty()) return {followed->score};
    return {diagnosis.score, upstream->second.finding, upstream->second.unexplained};
  } else if (record.implied && hypotheses.fits_followed(suspect, record.implied->second)) {
    const Diagnosis& first = record.diagnoses.at(record.implied->first);
    return {diagnosis.score, first.finding, first.unexplained};
  } else {
    explanation = explain(suspect);
  }
  diagnosis.finding = explanation ? explanation->finding : std::nullopt;
  diagnosis.unexplained = !explanation || !explanation->observation.empty();
  if (!agree && (diagnosis.unexplained || !diagnosis.finding ||
                 verdict_of(diagnosis.finding->cause) < Verdict::overflow)) {
    diagnosis = {diagnosis.score, disagreeing_replicas(suspect.held)};
  }
  if (explanation) diagnosis.missing = explanation->missing;
  const bool blames_other_side = diagnosis.finding && !diagnosis.finding->side.empty();
  if (diagnosis.faulty() && !blames_other_side) {
    if (!role.follows.empty() && upstream == record.diagnoses.end())
      record.implied = {role.name, hypotheses.implied_followed(suspect)};
    locate_error(suspect, copy, options.sample, diagnosis);
    if (diagnosis.location && explanation && !explanation->observation.empty()) {
      diagnosis.location->text += "; " + explanation->observation;
      diagnosis.location->observed = true;
    }
  } else if (explanation) {
    if (!scores[copy].passes()) diagnosis.strict = scores[copy];
    diagnosis.score = explanation->score;
  }
  return diagnosis;
}

}  // namespace shardiff
