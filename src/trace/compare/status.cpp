#include "status.hpp"

#include <algorithm>

#include "../align/batches.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

// Masks hide a key with minus infinity or any huge number, so they say nothing by differing.
bool is_mask(const StepGraph& graph, const StepValue& value) {
  const bool has_huge_numbers = std::ranges::any_of(value.rows, [](const RowSums& row) {
    return row.totals.non_finite > 0 || row.totals.magnitudes > kSmallestMaskValue;
  });
  // One module hands it to the next, perhaps without its name.
  const auto is_handed_on = [&](Index source) {
    return &graph.values[source] < &value && is_mask(graph, graph.values[source]);
  };
  return has_huge_numbers && (value.slot.find("mask") != std::string::npos ||
                              std::ranges::all_of(value.from.values, is_handed_on));
}

}  // namespace

MatchStatuses::MatchStatuses(const Matcher& matcher)
    : matcher_(matcher), known_(matcher.reference.values.size()) {
  for (Index number = 0; const auto& value : matcher.reference.values)
    by_slot_[{value.call, value.role, value.slot}] = number++;
}

MatchStatus MatchStatuses::of(Index value) const {
  auto& known = known_[value];
  if (!known) known = work_out(value);
  return *known;
}

std::vector<Index> MatchStatuses::missing_rows(Index value) const {
  using enum StepValue::Role;
  const StepGraph& graph = matcher_.reference;
  const StepValue& own = graph.values[value];
  std::vector<Index> rows = matcher_.match_of(value).missing;
  if (own.is_backward()) return rows;
  const auto gradient =
      by_slot_.find({own.call, own.role == input ? grad_input : grad_output, own.slot});
  const auto& mask = graph.calls[outermost_call(graph, own.call)].mask;
  if (gradient != by_slot_.end() && graph.values[gradient->second].rows.size() == own.rows.size()) {
    const auto gradients = graph.values[gradient->second].rows;
    std::erase_if(rows, [&](Index row) {
      return gradients[row].totals.magnitudes == 0 && gradients[row].totals.non_finite == 0;
    });
  } else if (mask && own.shape.size() == 3 && mask->shape() == Shape{own.shape[0], own.shape[1]}) {
    std::erase_if(rows, [&](Index row) { return mask->at(row) == 0; });
  }
  return rows;
}

bool MatchStatuses::has_wrong_copy(Index value) const {
  const StepGraph& graph = matcher_.candidate;
  if (!matcher_.has_unmatched_rows(value)) return false;
  // Padding has no gradient, so in the backward pass every unmatched row counts.
  if (matcher_.reference.values[value].is_backward()) return true;
  const auto& unmatched = matcher_.unmatched_rows_of(value);
  const auto fewest = std::ranges::min_element(
      unmatched, {}, [](const UnmatchedRows& each) { return each.rows.size(); });
  return std::ranges::any_of(unmatched, [&](const UnmatchedRows& each) {
    const StepValue& a = graph.values[each.value];
    const StepValue& b = graph.values[fewest->value];
    if (each.rows.empty() || a.rank == b.rank || a.shape != b.shape ||
        each.rows.size() == fewest->rows.size())
      return false;
    return had_same_input(graph, a.call, graph, b.call);
  });
}

std::vector<Index> MatchStatuses::gradients_before(Index value) const {
  const auto& values = matcher_.reference.values;
  std::vector<Index> found;
  std::set<Index> seen;
  for (std::vector<Index> pending = values[value].from.values; !pending.empty();) {
    const Index source = pending.back();
    pending.pop_back();
    if (!values[source].is_backward() || !seen.insert(source).second) continue;
    if (matcher_.match_of(source).found > 0 && !values[source].is_scalar()) {
      found.push_back(source);
    } else {
      const auto& earlier = values[source].from.values;
      pending.insert(pending.end(), earlier.begin(), earlier.end());
    }
  }
  return found;
}

bool MatchStatuses::is_first_gradient(Index value) const {
  const auto is_padded_otherwise = [&](Index source) {
    const StepValue& own = matcher_.reference.values[source];
    return matcher_.reference.calls[own.call].parent < 0 &&
           std::ranges::any_of(
               matcher_.counterparts(source),
               [&](Index other) {
                 const Index width = matcher_.candidate.values[other].width();
                 return width != own.width() && own.width() % width != 0;
               });
  };
  return !is_padded_otherwise(value) &&
         std::ranges::all_of(gradients_before(value), is_padded_otherwise);
}

bool MatchStatuses::is_rescaled(Index value) const {
  const Match& match = matcher_.match_of(value);
  if (match.found == 0) return false;
  if (!matcher_.reference.values[value].is_backward()) return !match.has_factor(1);
  const auto sources = gradients_before(value);
  if (sources.empty()) return match.is_uneven();
  return std::ranges::none_of(sources, [&](Index source) {
    const Match& before = matcher_.match_of(source);
    const double slack = 4 * match.limit * std::abs(before.greatest_factor);
    return match.least_factor >= before.least_factor - slack &&
           match.greatest_factor <= before.greatest_factor + slack;
  });
}

MatchStatus MatchStatuses::work_out(Index value) const {
  using enum StepValue::Role;
  const StepValue& own = matcher_.reference.values[value];
  const Match& match = matcher_.match_of(value);
  if (own.is_scalar() || is_mask(matcher_.reference, own)) return MatchStatus::unknown;
  if (own.role == grad_output && matcher_.counterparts(value).empty() &&
      matcher_.candidate_ran(own, output) && typical_row(own.rows) > 0)
    return MatchStatus::absent;
  if (!match.comparable || (!own.contexts.empty() && match.found == 0 && match.missing.empty()))
    return MatchStatus::unknown;
  // Such as attention weights that one side returns, and that are as wide as its other output.
  const auto is_own_slot = [&](Index other) {
    return matcher_.candidate.values[other].slot == own.slot;
  };
  if (match.found < std::ssize(match.missing) &&
      std::ranges::none_of(matcher_.counterparts(value), is_own_slot) &&
      !matcher_.has_unmatched_rows(value))
    return MatchStatus::unknown;
  if (!missing_rows(value).empty() || has_wrong_copy(value)) return MatchStatus::differs;
  return is_rescaled(value) ? MatchStatus::rescaled : MatchStatus::agrees;
}

}  // namespace shardiff
