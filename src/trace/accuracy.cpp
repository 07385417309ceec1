#include "accuracy.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "first_fault.hpp"
#include "place.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

FaultPlace place_of_end(const EndComparison& end) {
  const EndResult& result = end.result;
  if (result.kind == "update") return {"optimizer", result.name, "update", result.step};
  if (result.kind == "output") return {shown_name(""), result.name, "forward", result.step};
  return {shown_name(owner_of(result.name)), result.name + ".grad", "backward", result.step};
}

// Goes through one side's values in order, and holds each to the errors before it.
class AccuracyTest {
 public:
  AccuracyTest(const Matcher& matcher, const Standings& standings,
               const std::vector<EndComparison>& ends, std::size_t side)
      : matcher_(matcher), standings_(standings), ends_(ends), side_(side) {
    std::vector<Index> sources;
    for (const auto& end : ends)
      sources.insert(sources.end(), end.from.values.begin(), end.from.values.end());
    values_ = ancestors_of(matcher.reference, sources, [](Index) { return true; });
  }

  [[nodiscard]] std::optional<StepFault> overflow() const {
    const auto end = std::ranges::find_if(
        ends_, [&](const EndComparison& each) { return each.overflowed[side_] > 0; });
    if (end == ends_.end()) return std::nullopt;
    const auto first = std::ranges::find_if(values_, [&](Index value) {
      return matcher_.match_of(value).errors[side_].overflowed > 0;
    });
    return StepFault{
        first == values_.end() ? place_of_end(*end) : place_of(matcher_, standings_, *first),
        Finding{Cause::out_of_range, "it has NaN or infinity where its fp64 twin is finite"},
        kSideNames[side_]};
  }

  [[nodiscard]] std::optional<StepFault> inaccuracy(Strings& notes) {
    std::optional<Index> first_jump;
    for (const Index value : values_) {
      const Errors before = errors_before(value);
      const Match& match = matcher_.match_of(value);
      const RealError& own = match.errors[side_];
      errors_[value] = {std::max(before.whole, own.relative()),
                        std::max(before.row, own.worst_row)};
      if (match.found == 0 || matcher_.reference.values[value].is_scalar()) continue;
      if (auto fault = faulty_kernel(value, before)) return fault;
      const double usual = std::max({before.whole, match.errors[1 - side_].relative(), kFp32Unit});
      if (!first_jump && own.relative() > kLostPrecision * usual) first_jump = value;
    }
    const auto end = std::ranges::find_if(ends_, [&](const EndComparison& each) {
      const double usual = std::max(each.errors[1 - side_], unit_of(each.dtypes[side_]));
      return each.result.kind != "update" && !each.is_zero &&
             each.errors[side_] > kLostPrecision * std::max(usual, kFp32Unit);
    });
    if (end == ends_.end()) return std::nullopt;
    return lost_precision(*end, first_jump, notes);
  }

 private:
  struct Errors {
    double whole = 0;
    double row = 0;
  };

  [[nodiscard]] Errors errors_before(Index value) {
    Errors most;
    for (const Index source : matcher_.reference.values[value].from.values) {
      const Errors& each = errors_[source];
      most = {std::max(most.whole, each.whole), std::max(most.row, each.row)};
    }
    return most;
  }

  [[nodiscard]] const StepEvent* event_before(Index value, StepEvent::Kind kind) const {
    if (side_ == 0) return matcher_.reference.event_in(matcher_.reference.values[value].from, kind);
    const StepEvent* coarsest = nullptr;
    for (const Index other : matcher_.counterparts(value)) {
      const Steps& steps = matcher_.candidate;
      const StepEvent* event = steps.event_in(steps.values[other].from, kind);
      if (event && (!coarsest || unit_of(event->dtype) > unit_of(coarsest->dtype)))
        coarsest = event;
    }
    return coarsest;
  }

  // After these, correct code can be far from its twin.
  [[nodiscard]] const StepEvent* excuse_for(Index value) const {
    using enum StepEvent::Kind;
    const StepEvent* event = event_before(value, flipped);
    if (!event && matcher_.reference.values[value].is_backward())
      event = event_before(value, fused_attention);
    return event;
  }

  // A factor, or rows that are grossly wrong, where the inputs were accurate.
  [[nodiscard]] std::optional<StepFault> faulty_kernel(Index value, const Errors& before) const {
    const Match& match = matcher_.match_of(value);
    const RealError& own = match.errors[side_];
    const RealError& other = match.errors[1 - side_];
    // The other side's errors show how much this step magnifies, unless it has lost its twins.
    if (excuse_for(value) || match.limit > kLargestTwinNoise || own.squares == 0)
      return std::nullopt;
    const StepEvent* cast = event_before(value, StepEvent::Kind::cast);
    const double unit = std::max(unit_of(own.dtype), cast ? unit_of(cast->dtype) : 0);
    const double usual = std::max({unit, before.whole, other.relative()});
    const double slope = own.dot / own.squares;
    const double scatter = std::sqrt(std::max(0.0, square(own.relative()) - square(slope)));
    StepFault fault{place_of(matcher_, standings_, value), {}, kSideNames[side_]};
    fault.place.difference = own.relative();
    if (std::abs(slope) > std::max(kKernelGrowth * usual, kSmallestKernelFactor) &&
        scatter <= 3 * usual &&
        match.found * matcher_.reference.values[value].width() >= kFewestForSlope) {
      fault.place.factor = 1 + slope;
      fault.cause = {Cause::wrong_scale,
                     fmt::format("its real values are {:.7g} times their fp64 twins", 1 + slope),
                     {{"factor", 1 + slope}},
                     "A kernel there is wrong in this dtype, and right in fp64. Replace it."};
      return fault;
    }
    const double usual_row = std::max({unit, before.row, other.worst_row});
    const bool is_spread = own.relative() > own.worst_row / 4;
    if (own.worst_row <= std::max(kKernelGrowth * usual_row, kSmallestKernelError) ||
        (is_spread && own.relative() < kLargestStepLimit))
      return std::nullopt;
    fault.place.observation = fmt::format(
        "The twins agree, but on the {} side a row's real values are {} from theirs, against {} "
        "before it. A kernel there is wrong in {}, and right in fp64.",
        kSideNames[side_], percent(own.worst_row), percent(usual_row), own.dtype);
    return fault;
  }

  [[nodiscard]] std::optional<StepFault> lost_precision(const EndComparison& end,
                                                        std::optional<Index> jump,
                                                        Strings& notes) const {
    const std::string evidence =
        fmt::format("{} is {:.2g} from its fp64 twin, and on the other side {:.2g}",
                    place_of_end(end).tensor, end.errors[side_], end.errors[1 - side_]);
    const StepEvent* excuse = jump ? excuse_for(*jump) : nullptr;
    if (jump && excuse != nullptr) {
      notes.push_back(fmt::format(
          "On the {} side, {}. That starts at {} in {}, where correct code "
          "can be that far off.",
          kSideNames[side_], evidence, excuse->what, maker_of(matcher_, standings_, *jump)));
      return std::nullopt;
    }
    StepFault fault{
        jump ? place_of(matcher_, standings_, *jump) : place_of_end(end), {}, kSideNames[side_]};
    fault.place.difference =
        jump ? matcher_.match_of(*jump).errors[side_].relative() : end.errors[side_];
    const StepEvent* cast = jump ? event_before(*jump, StepEvent::Kind::cast) : nullptr;
    std::string dtype = jump ? "" : end.casts[side_];
    if (cast != nullptr) dtype = cast->dtype;
    const bool is_reduced = jump ? event_before(*jump, StepEvent::Kind::collective) != nullptr
                                 : end.had_collective && side_ == 1;
    const bool is_stored_narrow =
        jump && unit_of(matcher_.match_of(*jump).errors[side_].dtype) >
                    unit_of(matcher_.match_of(*jump).errors[1 - side_].dtype);
    if (is_stored_narrow) dtype = matcher_.match_of(*jump).errors[side_].dtype;
    if (dtype.empty()) {
      fault.cause = {Cause::low_precision_accumulation, evidence};
      fault.cause->basis = Basis::allowed;
    } else if (is_reduced && !is_stored_narrow) {
      fault.cause = {Cause::low_precision_reduction,
                     fmt::format("it is sent in {}, so that {}", dtype, evidence)};
    } else {
      fault.cause = {Cause::low_precision_operands,
                     fmt::format("it is rounded to {}, so that {}", dtype, evidence),
                     {},
                     "Use the same dtypes and autocast on both sides. If this is intended, pass "
                     "--allow low-precision-operands."};
    }
    return fault;
  }

  const Matcher& matcher_;
  const Standings& standings_;
  const std::vector<EndComparison>& ends_;
  std::size_t side_;
  std::set<Index> values_;
  std::map<Index, Errors> errors_;  // the largest up to each value
};

}  // namespace

std::optional<StepFault> find_inaccuracy(const Matcher& matcher, const Standings& standings,
                                         const std::vector<EndComparison>& ends, Strings& notes) {
  for (const std::size_t side : {1U, 0U}) {
    if (auto fault = AccuracyTest(matcher, standings, ends, side).overflow()) return fault;
  }
  // A lost twin begins again at the real values, and so hides how far they had strayed.
  const auto is_exact = [](const EndComparison& end) {
    return end.is_zero || end.result.kind == "update" || end.result.difference <= kLargestTwinNoise;
  };
  if (!matcher.reference.has_twins || !matcher.candidate.has_twins ||
      !std::ranges::all_of(ends, is_exact))
    return std::nullopt;
  for (const std::size_t side : {1U, 0U}) {
    if (auto fault = AccuracyTest(matcher, standings, ends, side).inaccuracy(notes)) return fault;
  }
  return std::nullopt;
}

}  // namespace shardiff
