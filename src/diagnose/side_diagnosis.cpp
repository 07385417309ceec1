#include "shardiff/diagnose/side_diagnosis.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "shardiff/diagnose/differences.hpp"
#include "shardiff/diagnose/hypotheses.hpp"
#include "shardiff/diagnose/location.hpp"
#include "shardiff/diagnose/suspect.hpp"

namespace shardiff {
namespace {

Index worst_of(const std::vector<Score>& scores) {
  return std::ranges::max_element(scores, {},
                                  [](const Score& s) { return std::pair(!s.passes(), s.rms); }) -
         scores.begin();
}

void locate_error(const Suspect& suspect, Index copy, Index sample, Outcome& outcome) {
  Assumptions assumptions = suspect.assumed;
  assumptions.bound = true;
  assumptions.compute = coarser(suspect.lenient.partial, suspect.lenient.compute);
  const auto& [rank, tensor] = suspect.held.copies[copy];
  const Reference reference = suspect.side.problem().reference(suspect.role.name, assumptions);
  const Score located =
      score(reference, {{tensor, suspect.strict}}, {.sample = sample, .locate = true}).front();
  outcome.error.location = locate(located.outliers, suspect.held, rank, reference.shape);
  if (const Index shard = suspect.failed.worst_shard; located.outliers.count == 0 && shard >= 0) {
    Location& location = *outcome.error.location;
    location.ranks = {suspect.shards.ranks[shard]};
    location.text += fmt::format(", most of all on rank {}", location.ranks.front());
  }
  outcome.error.proven = located.outliers.beyond_bound > 0 && assumptions.compute != DType::fp64;
}

}  // namespace

Outcome diagnose(SideRecord& record, const Role& role, const Standard& standard,
                 const Tensor& counterpart, const std::vector<Score>& scores,
                 const JudgeOptions& options) {
  const Side& side = *record.side;
  const Index copy = worst_of(scores);
  Outcome outcome{{scores[copy]}, {}};
  const bool agree = scores.size() == 1;
  if (scores[copy].passes() && agree && !could_hide_cause(scores[copy], standard)) return outcome;

  Suspect suspect(side, role, standard, counterpart, scores[copy], options.sample);
  suspect.known = record.causes;
  std::optional<Explanation> explanation = Explanation{std::nullopt, scores[copy]};
  const auto upstream = record.outcomes.find(role.follows);
  if (scores[copy].passes()) {
    if (auto hidden = hidden_cause(suspect)) explanation = hidden;
  } else if (const auto followed =
                 upstream != record.outcomes.end() ? follows_own_norm(suspect) : std::nullopt) {
    if (!upstream->second.faulty()) return {{followed->score}, {}};
    return {outcome.error, upstream->second.finding, upstream->second.unexplained};
  } else if (record.implied_norms && follows_norms(suspect, record.implied_norms->second)) {
    const Outcome& first = record.outcomes.at(record.implied_norms->first);
    return {outcome.error, first.finding, first.unexplained};
  } else {
    explanation = explain(suspect);
  }
  outcome.finding = explanation ? explanation->finding : std::nullopt;
  outcome.unexplained = !explanation || !explanation->observation.empty();
  if (!agree && (outcome.unexplained || !outcome.finding ||
                 verdict_of(outcome.finding->cause) < Verdict::overflow)) {
    outcome = {outcome.error, disagreeing_replicas(suspect.held)};
  }
  if (outcome.faulty()) {
    if (!role.follows.empty() && upstream == record.outcomes.end())
      record.implied_norms = {role.name, implied_norms(suspect)};
    locate_error(suspect, copy, options.sample, outcome);
    if (outcome.error.location && explanation && !explanation->observation.empty()) {
      outcome.error.location->text += "; " + explanation->observation;
      outcome.error.location->observed = true;
    }
  } else if (explanation) {
    if (!scores[copy].passes()) outcome.error.strict = scores[copy];
    outcome.error.score = explanation->score;
  }
  return outcome;
}

}  // namespace shardiff
