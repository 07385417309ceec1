#include <algorithm>

#include "../align/batches.hpp"
#include "../locate/locate.hpp"
#include "compare.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

// A pipeline's last stage is not the whole model, but its last module has the same output.
Index comparable_copy_of(const Matcher& matcher, Index value) {
  const auto& values = matcher.reference.values;
  for (Index same = value; !matcher.match_of(same).comparable;) {
    const auto& sources = values[same].from.values;
    if (sources.size() != 1 || sources.front() >= same ||
        values[sources.front()].rows.data() != values[same].rows.data())
      return value;
    same = sources.front();
    if (matcher.match_of(same).comparable) return same;
  }
  return value;
}

// A call on the reference's own input must give the rows in the reference's order too.
bool has_moved_rows(const Matcher& matcher, Index value) {
  const StepValue& own = matcher.reference.values[value];
  const Match& match = matcher.match_of(value);
  const double typical = typical_row(own.rows);
  const auto in_place = [&](const RowSums& a, const RowSums& b) {
    return std::abs(a.scattered - b.scattered) <= match.limit * std::max(size_of(a), typical);
  };
  std::map<Index, bool> rank_has_order;
  for (const Index other : matcher.counterparts(value)) {
    const StepValue& theirs = matcher.candidate.values[other];
    if (theirs.shape == own.shape && theirs.slot == own.slot && !match.is_partial &&
        had_same_input(matcher.reference, own.call, matcher.candidate, theirs.call))
      rank_has_order[theirs.rank] |= std::ranges::equal(own.rows, theirs.rows, in_place);
  }
  return std::ranges::any_of(rank_has_order, [](const auto& entry) { return !entry.second; });
}

EndComparison describe_output(const Matcher& matcher, Index value) {
  const StepValue& own = matcher.reference.values[value];
  const Match& match = matcher.match_of(value);
  const auto& [a, b] = match.errors;
  const bool same_bits = match.difference <= kTwinLimit && a.bits == b.bits &&
                         std::abs(a.errors - b.errors) <= kLargestTwinNoise * a.errors;
  return {
      .result = {tensor_name(matcher.reference, own), ResultKind::output, own.step + 1,
                 same_bits ? Verdict::identical : Verdict::rounding, match.difference, match.limit},
      .sources = {value},
      .is_zero = typical_row(own.rows) == 0,
      .errors = {a.relative(), b.relative()},
      .overflowed = {a.overflowed, b.overflowed},
      .dtypes = {a.dtype, b.dtype}};
}

// Where no parameter has a gradient, that of the model's input is what the backward pass is for.
EndComparison compare_input_gradient(const MatchStatuses& statuses, Index value) {
  EndComparison comparison = describe_output(statuses.matcher(), value);
  if (statuses.of(value) == MatchStatus::agrees && statuses.matcher().match_of(value).has_factor(1))
    return comparison;
  comparison.mismatch = {fault_at(statuses, value), value};
  comparison.result.verdict = Verdict::defect;
  return comparison;
}

}  // namespace

Ends compare_outputs(const MatchStatuses& statuses, Index step, std::vector<gap::Any>& gaps) {
  const Matcher& matcher = statuses.matcher();
  const StepGraph& graph = matcher.reference;
  Ends comparisons;
  Strings unmatched;
  Strings losses;
  for (Index number = 0; number < std::ssize(graph.values); ++number) {
    const StepValue& outer = graph.values[number];
    if (outer.step != step || graph.calls[outer.call].parent >= 0) continue;
    if (outer.role == StepValue::Role::grad_input) {
      if (statuses.of(number) == MatchStatus::unknown) {
        unmatched.push_back(tensor_name(graph, outer));
      } else {
        comparisons.push_back(compare_input_gradient(statuses, number));
      }
    }
    if (outer.role != StepValue::Role::output) continue;
    const Index value = comparable_copy_of(matcher, number);
    const Match& match = matcher.match_of(value);
    const bool lacks_rows = !statuses.missing_rows(value).empty();
    const bool is_wrong =
        match.comparable &&
        (statuses.has_wrong_copy(value) || (match.found > 0 && !match.has_factor(1)) ||
         (lacks_rows ? matcher.has_unmatched_rows(value)
                     : match.missing.empty() && has_moved_rows(matcher, value)));
    // Each rank's loss is that of its own share.
    const bool is_own_loss =
        outer.is_scalar() && std::ranges::none_of(matcher.counterparts(value), [&](Index other) {
          return had_same_input(graph, outer.call, matcher.candidate,
                                matcher.candidate.values[other].call);
        });
    if (!match.comparable || (lacks_rows && (!is_wrong || is_own_loss))) {
      (is_own_loss ? losses : unmatched).push_back(tensor_name(graph, outer));
      continue;
    }
    EndComparison& comparison = comparisons.emplace_back(describe_output(matcher, value));
    if (!is_wrong || is_own_loss) continue;
    comparison.mismatch = {fault_at(statuses, value), value};
    comparison.mismatch->is_reordered =
        !lacks_rows && match.has_factor(1) && !statuses.has_wrong_copy(value);
    comparison.result.verdict = Verdict::defect;
    comparison.result.difference = comparison.mismatch->fault.difference.value_or(match.difference);
  }
  if (comparisons.empty()) unmatched.insert(unmatched.end(), losses.begin(), losses.end());
  if (!unmatched.empty()) gaps.emplace_back(gap::UnmatchedOutputs{unmatched});
  return comparisons;
}

}  // namespace shardiff
