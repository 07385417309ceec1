// Compares the integers that an embedding of positions was given, token by token.
#include <fmt/format.h>

#include "../data.hpp"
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
std::vector<PlacedToken> placed_tokens(const Steps& steps, Index call) {
  const auto& positions = steps.calls[call].indices;
  const auto& tokens = steps.calls[outermost_call(steps, call)].tokens;
  if (!positions || !tokens || positions->size() == 0 || positions->cols() != tokens->cols())
    return {};
  std::vector<PlacedToken> placed(tokens->size());
  for (Index i = 0; i < tokens->size(); ++i)
    placed[i] = {tokens->at(i), std::llround(positions->at(i % positions->size()))};
  return placed;
}

}  // namespace

std::string offset_text(Index offset) {
  return fmt::format("{} {}", counted(std::abs(offset), "position"),
                     offset > 0 ? "further on" : "further back");
}

std::optional<Finding> positions_cause(const Scene& scene, Index value) {
  const Steps& reference = scene.matcher.reference;
  const Steps& candidate = scene.matcher.candidate;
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
  for (const Index other : scene.matcher.counterparts(value))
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
  const std::string on_ranks =
      candidate.rank_count() > 1 ? " on " + runs_text("rank", ranks, 0) : "";
  return Finding{
      Cause::wrong_positions,
      fmt::format("tokens{} lie {} than in the reference{}", on_ranks, offset_text(offset),
                  count < misplaced.size() ? ", and some have other offsets" : ""),
      {{"offset", static_cast<double>(offset)}}};
}

}  // namespace shardiff
