#include "parameters.hpp"

#include <algorithm>
#include <cmath>

#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

// With no whole to compare with, equal pieces of a constant are shards if their placements say so,
// or else if their gradients differ.
Whole reference_start(const StepGraph& graph, const ShardIndex& index, const ShardList& pieces) {
  Whole start = distinct_starts(pieces);
  if (pieces.size() == 1 || !is_constant(start.sums)) return start;
  if (const auto& placement = pieces.front()->placement) {
    const auto is_copy = [&](const ShardSummary* each) {
      return each->placement && each->placement->offset == placement->offset;
    };
    return with_copies(start, std::ranges::count_if(pieces, is_copy));
  }
  const Whole gradient = add_up(graph, start, index.later(start, ShardSummary::Kind::gradient, 0));
  const auto classes = std::ssize(equal_classes(gradient, kLargestTwinNoise * gradient.size()));
  return classes > 1 ? with_copies(start, std::max<Index>(std::ssize(pieces) / classes, 1)) : start;
}

// The smallest whole that the pieces make which is as large as the reference, preferring one with
// its values.
Whole candidate_start(const Whole& reference, const ShardList& pieces) {
  const Whole distinct = distinct_starts(pieces);
  const auto misfit = [&](const Whole& whole) {
    return std::tuple(whole.count < reference.count - 0.5, !same_start(reference.sums, whole.sums),
                      std::round(std::abs(whole.count - reference.count)));
  };
  Whole best = distinct;
  const Whole all = with_copies(distinct, 1);
  const auto most = static_cast<Index>(all.count / std::max(reference.count, 1.0));
  for (Index copies = most; copies >= 1 && misfit(best) != misfit(reference); --copies) {
    if (std::ssize(pieces) % copies != 0) continue;
    Whole whole = with_copies(distinct, copies);
    if (same_start(reference.sums, whole.sums) && misfit(whole) < misfit(best))
      best = std::move(whole);
  }
  return best;
}

Mismatch start_mismatch(const SharedParameter& parameter) {
  const Whole& whole = parameter.reference;
  const Whole& held = parameter.candidate;
  StepFault fault{in_module(owner_of(parameter.name)), parameter.name, StepPass::start};
  for (const auto& each : held.held) {
    if (!same_start(whole.sums, each.sums)) fault.ranks.push_back(each.piece->rank);
  }
  const bool is_whole = held.first().count == std::llround(whole.count);
  if (fault.ranks.size() == held.held.size() && is_whole && whole.size() > 0)
    fault.difference =
        distance(whole.sums.by_position, held.held.front().sums.by_position) / whole.size();
  return {fault};
}

SharedParameter compare_start(const std::string& name, const StepGraph& reference,
                              const ShardIndex& in_reference, const ShardList& theirs) {
  const ShardList& own = in_reference.starts().at(name);
  SharedParameter parameter{name, own.front()->names.front(),
                            own.front()->kind == ShardSummary::Kind::buffer,
                            reference_start(reference, in_reference, own)};
  const Whole& whole = parameter.reference;
  const Whole& held = parameter.candidate = candidate_start(whole, theirs);
  const bool agrees = own.front()->agrees_by_content ||
                      (same_start(whole.sums, held.sums) && held.count > whole.count - 0.5);
  const double all = with_copies(held, 1).count;
  const auto is_whole = [&](const ShardSummary* piece) {
    return piece->count == own.front()->count;
  };
  const bool are_whole = own.size() == 1 && std::ranges::all_of(theirs, is_whole);
  parameter.adds_up = agrees || are_whole || std::abs(held.count - whole.count) < 0.5 ||
                      (held.count < whole.count && std::abs(all - whole.count) < 0.5);
  parameter.same_order = are_whole && std::ranges::all_of(theirs, [&](const ShardSummary* piece) {
                           return distance(piece->sums.by_position, whole.sums.by_position) <=
                                      kStartLimit * whole.sums.totals.magnitudes &&
                                  (piece->shape == own.front()->shape || !is_constant(whole.sums));
                         });
  parameter.may_follow_batch = parameter.is_buffer && !are_whole;
  EndComparison& comparison = parameter.comparison;
  comparison.result = {name, parameter.is_buffer ? ResultKind::buffer : ResultKind::parameter};
  comparison.result.limit = kStartLimit;
  if (!agrees && parameter.adds_up) {
    comparison.mismatch = start_mismatch(parameter);
    comparison.result.difference = comparison.mismatch->fault.difference.value_or(
        distance(whole.sums.by_key, held.sums.by_key) / std::max(whole.size(), held.size()));
  }
  return parameter;
}

}  // namespace

Starts compare_starts(const StepGraph& reference, const ShardIndex& in_reference,
                      const ShardIndex& in_candidate,
                      const std::function<bool(const std::string&)>& is_wanted) {
  Starts starts;
  const std::array sides{&in_reference, &in_candidate};
  std::set<std::string> unplaced;
  for (const std::size_t side : {0U, 1U}) {
    for (const auto& [name, pieces] : sides[side]->starts()) {
      const ShardSummary& piece = *pieces.front();
      if (piece.kind == ShardSummary::Kind::buffer || name != piece.names.front() ||
          !is_wanted(owner_of(name)))
        continue;
      starts.total += side == 0 ? 1 : 0;
      if (std::ranges::any_of(piece.names, [&](const std::string& each) {
            return sides[1 - side]->starts().contains(each);
          }))
        continue;
      starts.unpaired[side].push_back(name);
      if (side == 0 && name != without_numbers(name)) unplaced.insert(without_numbers(name));
    }
  }
  std::set<std::string> seen;
  for (const auto& piece : reference.ends) {
    for (const auto& name : piece.is_start() ? piece.names : Strings{}) {
      const auto theirs = in_candidate.starts().find(name);
      // If some layer's name is missing, the ranks may use another's for it.
      if (theirs == in_candidate.starts().end() || !seen.insert(name).second ||
          (unplaced.contains(without_numbers(name)) && theirs->second.size() > 1) ||
          !is_wanted(owner_of(name)))
        continue;
      const std::string& first = piece.names.front();
      const auto tied = in_candidate.starts().find(first);
      if (name != first && tied != in_candidate.starts().end() && tied->second == theirs->second)
        continue;
      starts.shared.push_back(compare_start(name, reference, in_reference, theirs->second));
    }
  }
  return starts;
}

}  // namespace shardiff
