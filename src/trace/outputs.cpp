#include "outputs.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "data.hpp"
#include "place.hpp"
#include "shardiff/judge/thresholds.hpp"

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
      .result = {tensor_name(matcher.reference, own), "output", own.step + 1,
                 same_bits ? Verdict::identical : Verdict::rounding, match.difference, match.limit},
      .from = {{value}, {}},
      .is_zero = typical_row(own.rows) == 0,
      .errors = {a.relative(), b.relative()},
      .overflowed = {a.overflowed, b.overflowed},
      .dtypes = {a.dtype, b.dtype}};
}

// Where no parameter has a gradient, that of the model's input is what the backward pass is for.
EndComparison compare_input_gradient(const Matcher& matcher, const Standings& standings,
                                     Index value) {
  EndComparison comparison = describe_output(matcher, value);
  if (standings.of(value) == Standing::agrees && matcher.match_of(value).has_factor(1))
    return comparison;
  comparison.fault = fault_at(matcher, standings, value);
  comparison.result.verdict = Verdict::defect;
  return comparison;
}

}  // namespace

std::vector<EndComparison> compare_outputs(const Matcher& matcher, const Standings& standings,
                                           Index step, std::vector<Missing>& missing) {
  const Steps& steps = matcher.reference;
  std::vector<EndComparison> comparisons;
  Strings unmatched;
  Strings losses;
  for (Index number = 0; number < std::ssize(steps.values); ++number) {
    const StepValue& outer = steps.values[number];
    if (outer.step != step || steps.calls[outer.call].parent >= 0) continue;
    if (outer.role == StepValue::Role::grad_input) {
      if (standings.of(number) == Standing::unknown) {
        unmatched.push_back(tensor_name(steps, outer));
      } else {
        comparisons.push_back(compare_input_gradient(matcher, standings, number));
      }
    }
    if (outer.role != StepValue::Role::output) continue;
    const Index value = comparable_copy_of(matcher, number);
    const Match& match = matcher.match_of(value);
    const bool lacks_rows = !standings.missing_rows(value).empty();
    const bool is_wrong =
        match.comparable &&
        (standings.has_wrong_copy(value) || (match.found > 0 && !match.has_factor(1)) ||
         (lacks_rows ? std::ranges::any_of(matcher.strays_of(value),
                                           [](const Strays& each) { return !each.rows.empty(); })
                     : match.missing.empty() && has_moved_rows(matcher, value)));
    // Each rank's loss is that of its own share.
    const bool is_own_loss =
        outer.is_scalar() && std::ranges::none_of(matcher.counterparts(value), [&](Index other) {
          return had_same_input(steps, outer.call, matcher.candidate,
                                matcher.candidate.values[other].call);
        });
    if (!match.comparable || (lacks_rows && (!is_wrong || is_own_loss))) {
      (is_own_loss ? losses : unmatched).push_back(tensor_name(steps, outer));
      continue;
    }
    EndComparison& comparison = comparisons.emplace_back(describe_output(matcher, value));
    if (!is_wrong || is_own_loss) continue;
    comparison.fault = fault_at(matcher, standings, value);
    if (!lacks_rows && match.has_factor(1) && !standings.has_wrong_copy(value))
      comparison.fault->cause = {Cause::shard_order, "it has the right rows, in another order"};
    comparison.result.verdict = Verdict::defect;
    comparison.result.difference = comparison.fault->place.difference.value_or(match.difference);
  }
  if (comparisons.empty()) unmatched.insert(unmatched.end(), losses.begin(), losses.end());
  if (!unmatched.empty()) {
    missing.push_back(
        {fmt::format("The sharded capture lacks all or a part of {}", listed(unmatched, 3)),
         "Have both sides compute the same outputs, for the same tokens."});
  }
  return comparisons;
}

}  // namespace shardiff
