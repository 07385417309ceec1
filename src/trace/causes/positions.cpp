// Compares the integers that an embedding of positions was given, token by token.
#include <fmt/format.h>

#include "../data.hpp"
#include "hypotheses.hpp"

namespace shardiff {
namespace {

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
  std::map<Index, Index> offsets;
  std::map<Index, std::set<Index>> ranks;
  Index misplaced = 0;
  for (const Index call : calls) {
    for (const auto& [id, position] : placed_tokens(candidate, call)) {
      const auto known = places.find(id);
      if (known == places.end() || known->second.contains(position)) continue;
      ++misplaced;
      for (const Index right : known->second) {
        ++offsets[position - right];
        ranks[position - right].insert(candidate.calls[call].rank);
      }
    }
  }
  if (misplaced == 0) return std::nullopt;
  const auto [offset, count] = commonest(offsets);
  const std::string on_ranks =
      candidate.rank_count() > 1 ? " on " + runs_text("rank", ranks[offset], 0) : "";
  return Finding{
      Cause::wrong_positions,
      fmt::format("tokens{} lie {} than in the reference{}", on_ranks, offset_text(offset),
                  count < misplaced ? ", and some have other offsets" : ""),
      {{"offset", static_cast<double>(offset)}}};
}

}  // namespace shardiff
