#include "starts.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

// With no whole to compare with, equal pieces of a constant are shards if their gradients differ.
Whole reference_start(const Steps& steps, const PieceIndex& index, const Pieces& pieces) {
  Whole start = distinct_starts(pieces);
  if (pieces.size() == 1 || !is_constant(start.sums)) return start;
  const Whole gradient = add_up(steps, start, index.later(start, EndPiece::Kind::gradient, 0));
  const auto classes = std::ssize(equal_classes(gradient, kLargestTwinNoise * gradient.size()));
  return classes > 1 ? with_copies(start, std::max<Index>(std::ssize(pieces) / classes, 1)) : start;
}

// The smallest whole that the pieces make which is as large as the reference, preferring one with
// its values.
Whole candidate_start(const Whole& reference, const Pieces& pieces) {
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

std::optional<Finding> rounded_start(const SharedParameter& parameter, std::string& side) {
  const std::array pieces{parameter.reference.held.front().piece,
                          parameter.candidate.held.front().piece};
  const std::size_t narrower = unit_of(pieces[1]->holds) > unit_of(pieces[0]->holds) ? 1 : 0;
  const double unit = unit_of(pieces[narrower]->holds);
  const EndSums& a = parameter.reference.sums;
  const EndSums& b = parameter.candidate.sums;
  // Rounding to bf16 keeps every key. Rounding to fp16 first changes one in sixteen.
  const double moved = pieces[narrower]->holds == "bfloat16" ? 4 * unit : 0.5;
  if (unit == unit_of(pieces[1 - narrower]->holds) ||
      std::abs(a.totals.magnitudes - b.totals.magnitudes) > unit * a.totals.magnitudes ||
      distance(a.by_key, b.by_key) > moved * parameter.reference.size())
    return std::nullopt;
  side = kSideNames[narrower];
  return Finding{
      Cause::low_precision_operands,
      fmt::format("it starts from the other side's values, rounded to {}", pieces[narrower]->holds),
      {},
      parameter.is_buffer
          ? "Keep this buffer in fp32: model.to(dtype) rounds buffers too."
          : "Start both sides from the same values: round the master weights too, or "
            "give both the fp32 ones."};
}

StepFault start_fault(const SharedParameter& parameter, const PieceIndex& in_reference) {
  const Whole& whole = parameter.reference;
  const Whole& held = parameter.candidate;
  StepFault fault{{shown_name(owner_of(parameter.name)), parameter.name, "start"}};
  std::vector<Index> right;
  for (const auto& each : held.held)
    (same_start(whole.sums, each.sums) ? right : fault.place.ranks).push_back(each.piece->rank);
  if (!right.empty()) {
    fault.cause = {
        Cause::replicas_disagree,
        fmt::format("only on {} does it start from the reference's values", ranks_text(right))};
    return fault;
  }
  if (held.count < whole.count - 0.5) {
    fault.cause = {Cause::duplicate_shard,
                   "some ranks hold the same shard, and none holds the rest"};
    return fault;
  }
  fault.cause = rounded_start(parameter, fault.side);
  for (const auto& [name, pieces] : in_reference.starts()) {
    if (!fault.cause && !is_constant(held.sums) && same_start(pieces.front()->sums, held.sums))
      fault.cause = {Cause::aliased_weight, fmt::format("it has the values of {}", name)};
  }
  if (!fault.cause)
    fault.cause = {
        Cause::inputs_differ,
        "it starts from other values",
        {},
        "Load the same weights on both sides, and capture before any step changes them."};
  if (held.held.front().piece->count == std::llround(whole.count) && whole.size() > 0)
    fault.place.difference =
        distance(whole.sums.by_position, held.held.front().sums.by_position) / whole.size();
  return fault;
}

SharedParameter compare_start(const std::string& name, const Steps& reference,
                              const PieceIndex& in_reference, const Pieces& theirs) {
  const Pieces& own = in_reference.starts().at(name);
  SharedParameter parameter{name, own.front()->names.front(),
                            own.front()->kind == EndPiece::Kind::buffer,
                            reference_start(reference, in_reference, own)};
  const Whole& whole = parameter.reference;
  const Whole& held = parameter.candidate = candidate_start(whole, theirs);
  const bool agrees = same_start(whole.sums, held.sums) && held.count > whole.count - 0.5;
  const double all = with_copies(held, 1).count;
  const auto is_whole = [&](const EndPiece* piece) { return piece->count == own.front()->count; };
  const bool are_whole = own.size() == 1 && std::ranges::all_of(theirs, is_whole);
  parameter.adds_up = agrees || are_whole || std::abs(held.count - whole.count) < 0.5 ||
                      (held.count < whole.count && std::abs(all - whole.count) < 0.5);
  parameter.same_order = are_whole && std::ranges::all_of(theirs, [&](const EndPiece* piece) {
                           return distance(piece->sums.by_position, whole.sums.by_position) <=
                                      kStartLimit * whole.sums.totals.magnitudes &&
                                  (piece->shape == own.front()->shape || !is_constant(whole.sums));
                         });
  EndComparison& comparison = parameter.comparison;
  comparison.result = {name, parameter.is_buffer ? "buffer" : "parameter"};
  comparison.result.limit = kStartLimit;
  if (!agrees && parameter.adds_up) {
    comparison.fault = start_fault(parameter, in_reference);
    comparison.result.verdict = comparison.fault->verdict();
    comparison.result.difference = comparison.fault->place.difference.value_or(
        distance(whole.sums.by_key, held.sums.by_key) / std::max(whole.size(), held.size()));
  }
  return parameter;
}

}  // namespace

Starts compare_starts(const Steps& reference, const PieceIndex& in_reference,
                      const PieceIndex& in_candidate,
                      const std::function<bool(const std::string&)>& is_wanted) {
  Starts starts;
  const std::array sides{&in_reference, &in_candidate};
  std::set<std::string> unplaced;
  for (const std::size_t side : {0U, 1U}) {
    for (const auto& [name, pieces] : sides[side]->starts()) {
      const EndPiece& piece = *pieces.front();
      if (piece.kind == EndPiece::Kind::buffer || name != piece.names.front() ||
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
    for (const auto& name : piece.names) {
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
