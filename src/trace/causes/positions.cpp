// Compares the integers that an embedding of positions was given, token by token.
#include "../align/batches.hpp"
#include "hypotheses.hpp"

namespace shardiff {
namespace {

// A repeated token votes for each place that it has, so all of them would take quadratic time.
constexpr std::size_t kPositionVoters = 128;

struct PlacedToken {
  double id;
  Index position;
};

// Nothing unless the call has one integer for each token, or for each token of a sequence.
std::vector<PlacedToken> placed_tokens(const StepGraph& graph, Index call) {
  const auto& positions = graph.calls[call].indices;
  const auto& tokens = graph.calls[outermost_call(graph, call)].tokens;
  if (!positions || !tokens || positions->size() == 0 || positions->cols() != tokens->cols())
    return {};
  std::vector<PlacedToken> placed(tokens->size());
  for (Index i = 0; i < tokens->size(); ++i)
    placed[i] = {tokens->at(i), std::llround(positions->at(i % positions->size()))};
  return placed;
}

}  // namespace

std::optional<StepCause> positions_cause(const DiagnosisContext& context, Culprit& culprit) {
  if (!culprit.value) return std::nullopt;
  const Index value = *culprit.value;
  const StepGraph& reference = context.matcher.reference;
  const StepGraph& candidate = context.matcher.candidate;
  const StepValue& own = reference.values[value];
  if (own.role != StepValue::Role::output || !takes_positions(reference.calls[own.call]))
    return std::nullopt;
  // A token's id says where it may lie. The offset that fits most of the others is the one.
  std::map<double, std::set<Index>> places;
  for (const auto& each : reference.values) {
    if (each.step != own.step || each.role != own.role ||
        reference.module_of(each) != reference.module_of(own))
      continue;
    for (const auto& [id, position] : placed_tokens(reference, each.call))
      places[id].insert(position);
  }
  std::set<Index> calls;
  for (const Index other : context.matcher.counterparts(value))
    calls.insert(candidate.values[other].call);
  std::vector<std::pair<PlacedToken, Index>> misplaced;  // each with its rank
  for (const Index call : calls) {
    for (const PlacedToken& token : placed_tokens(candidate, call)) {
      const auto known = places.find(token.id);
      if (known != places.end() && !known->second.contains(token.position))
        misplaced.emplace_back(token, candidate.calls[call].rank);
    }
  }
  if (misplaced.empty()) return std::nullopt;
  std::map<Index, Index> votes;
  for (std::size_t i = 0; i < misplaced.size(); i += (misplaced.size() / kPositionVoters) + 1) {
    const PlacedToken& token = misplaced[i].first;
    for (const Index right : places[token.id]) ++votes[token.position - right];
  }
  const Index offset = commonest(votes).first;
  std::set<Index> ranks;
  std::size_t count = 0;
  for (const auto& [token, rank] : misplaced) {
    if (!places[token.id].contains(token.position - offset)) continue;
    ranks.insert(rank);
    ++count;
  }
  if (candidate.rank_count() == 1) ranks.clear();
  const bool has_others = count < misplaced.size();
  return StepCause{Cause::wrong_positions, has_others ? Basis::allowed : Basis::recomputed,
                   why::OtherPositions{ranks, offset, has_others}};
}

}  // namespace shardiff
