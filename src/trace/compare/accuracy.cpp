#include <algorithm>

#include "../locate/locate.hpp"
#include "compare.hpp"
#include "shardiff/numeric/sums.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

StepFault place_of_end(const EndComparison& end) {
  const EndResult& result = end.result;
  if (result.kind == ResultKind::update)
    return {{Place::Kind::optimizer}, result.name, StepPass::update, result.step};
  if (result.kind == ResultKind::state)
    return {{Place::Kind::state}, result.name, StepPass::update, result.step};
  if (result.kind != ResultKind::gradient) return {{}, result.name, StepPass::forward, result.step};
  return {in_module(owner_of(result.name)), result.name + ".grad", StepPass::backward, result.step};
}

// The coarsest that the other side ever rounds to, or that a side has chosen for its modules'
// results. So a model in bf16 may be compared with one in fp32.
double working_unit(const StepGraph& own, const StepGraph& other) {
  double unit =
      std::max(std::min(coarsest_unit(own), unit_roundoff(DType::bf16)), coarsest_unit(other));
  for (const StepEvent& event : other.events) {
    if (event.kind == StepEvent::Kind::cast) unit = std::max(unit, unit_of(event.dtype));
  }
  return unit;
}

// Goes through one side's values in order, and holds each to the errors before it.
class AccuracyTest {
 public:
  AccuracyTest(const MatchStatuses& statuses, const Ends& ends, std::size_t side)
      : matcher_(statuses.matcher()),
        statuses_(statuses),
        ends_(ends),
        side_(side),
        working_unit_(working_unit(matcher_.side(side), matcher_.side(1 - side))) {
    std::vector<Index> sources;
    for (const auto& end : ends)
      sources.insert(sources.end(), end.sources.begin(), end.sources.end());
    values_ = ancestors_of(matcher_.reference, sources, [](Index) { return true; });
  }

  [[nodiscard]] std::optional<Culprit> overflow() const {
    const auto end = std::ranges::find_if(
        ends_, [&](const EndComparison& each) { return each.overflowed[side_] > 0; });
    if (end == ends_.end()) return std::nullopt;
    const auto first = std::ranges::find_if(values_, [&](Index value) {
      return matcher_.match_of(value).errors[side_].overflowed > 0;
    });
    return culprit_at(first == values_.end() ? std::nullopt : std::optional(*first), &*end,
                      Inaccuracy::Kind::overflow);
  }

  [[nodiscard]] std::optional<Culprit> inaccuracy(std::vector<remark::Any>& remarks) {
    std::optional<Index> first_jump;
    std::optional<Index> first_narrowed;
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
      if (!first_narrowed && is_narrowed(event_before(value, StepEvent::Kind::cast), own.relative(),
                                         match.errors[1 - side_].relative()))
        first_narrowed = value;
    }
    const auto end = std::ranges::find_if(ends_, [&](const EndComparison& each) {
      const double other = each.errors[1 - side_];
      const double usual = std::max({other, unit_of(each.dtypes[side_]), kFp32Unit});
      return each.result.kind != ResultKind::update && !each.is_zero &&
             (each.errors[side_] > kLostPrecision * usual ||
              is_narrowed(each.casts[side_], each.errors[side_], other));
    });
    if (end != ends_.end())
      return lost_precision(*end, first_jump ? first_jump : first_narrowed, remarks);
    return first_narrowed ? std::optional(narrowed_value(*first_narrowed)) : std::nullopt;
  }

  // A plain reference often has no master weights. That is no fault of the sharded side.
  [[nodiscard]] std::optional<Culprit> lost_update(std::vector<remark::Any>& remarks) const {
    const auto lost = [&](const EndComparison& each) { return each.lost_of_update[side_]; };
    const auto end = std::ranges::max_element(ends_, {}, lost);
    if (end == ends_.end() || lost(*end) < kLostUpdate) return std::nullopt;
    if (side_ == kReference) {
      if (end->result.step == 1)
        remarks.emplace_back(remark::ReferenceLosesUpdates{end->result.name, end->dtypes[side_]});
      return std::nullopt;
    }
    Culprit culprit = culprit_at(std::nullopt, &*end, Inaccuracy::Kind::update);
    culprit.fault.difference = lost(*end);
    return culprit;
  }

 private:
  struct Errors {
    double whole = 0;
    double row = 0;
  };

  [[nodiscard]] Culprit culprit_at(std::optional<Index> value, const EndComparison* end,
                                   Inaccuracy::Kind kind) const {
    Culprit culprit{.stage = Culprit::Stage::accuracy,
                    .fault = value ? place_of(statuses_, *value) : place_of_end(*end),
                    .value = value,
                    .end = end,
                    .inaccuracy = Inaccuracy{kind}};
    culprit.fault.side = side_;
    return culprit;
  }

  [[nodiscard]] Errors errors_before(Index value) {
    Errors most;
    for (const Index source : matcher_.reference.values[value].from.values) {
      const Errors& each = errors_[source];
      most = {std::max(most.whole, each.whole), std::max(most.row, each.row)};
    }
    return most;
  }

  [[nodiscard]] const StepEvent* event_before(Index value, StepEvent::Kind kind) const {
    return matcher_.event_before(value, kind, side_);
  }

  // Whether a cast to fewer bits than the runs work in accounts for the error. Between bf16 and
  // fp8, or fp16 and bf16, too few bits are lost for the error's size alone to show it.
  [[nodiscard]] bool is_narrowed(const StepEvent* cast, double error, double other_error) const {
    const double unit = cast == nullptr ? 0 : unit_of(cast->dtype);
    return unit > working_unit_ && error > kShareOfCast * unit &&
           error > kMoreAccurate * other_error;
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
  [[nodiscard]] std::optional<Culprit> faulty_kernel(Index value, const Errors& before) const {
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
    Culprit culprit = culprit_at(value, nullptr, Inaccuracy::Kind::kernel);
    culprit.fault.difference = own.relative();
    if (std::abs(slope) > std::max(kKernelGrowth * usual, kSmallestKernelFactor) &&
        scatter <= kScatterOfFactor * usual &&
        match.found * matcher_.reference.values[value].width() >= kFewestForSlope) {
      culprit.fault.factor = 1 + slope;
      return culprit;
    }
    const double usual_row = std::max({unit, before.row, other.worst_row});
    const bool is_spread = own.relative() > own.worst_row / kWorstRowOfSpread;
    if (own.worst_row <= std::max(kKernelGrowth * usual_row, kSmallestKernelError) ||
        (is_spread && own.relative() < kLargestStepLimit))
      return std::nullopt;
    culprit.fault.observation = seen::WrongKernel{own.worst_row, usual_row, own.dtype};
    return culprit;
  }

  // `error` is that of the value itself, or of an end result that comes from it.
  [[nodiscard]] Inaccuracy loss_at(Index value, why::LostPrecision error) const {
    const auto& errors = matcher_.match_of(value).errors;
    const StepEvent* cast = event_before(value, StepEvent::Kind::cast);
    const bool is_stored_narrow = unit_of(errors[side_].dtype) > unit_of(errors[1 - side_].dtype);
    if (cast != nullptr) error.dtype = cast->dtype;
    if (is_stored_narrow) error.dtype = errors[side_].dtype;
    return {Inaccuracy::Kind::precision, std::move(error), cast,
            !is_stored_narrow && matcher_.follows_collective(value, side_)};
  }

  [[nodiscard]] Culprit narrowed_value(Index value) const {
    const auto& errors = matcher_.match_of(value).errors;
    Culprit culprit = culprit_at(value, nullptr, Inaccuracy::Kind::precision);
    culprit.fault.difference = errors[side_].relative();
    culprit.inaccuracy = loss_at(
        value, {culprit.fault.tensor, {errors[side_].relative(), errors[1 - side_].relative()}});
    return culprit;
  }

  [[nodiscard]] std::optional<Culprit> lost_precision(const EndComparison& end,
                                                      std::optional<Index> jump,
                                                      std::vector<remark::Any>& remarks) const {
    why::LostPrecision error{place_of_end(end).tensor, {end.errors[side_], end.errors[1 - side_]}};
    if (const StepEvent* excuse = jump ? excuse_for(*jump) : nullptr; jump && excuse != nullptr) {
      remarks.emplace_back(
          remark::ExcusedError{side_, error, excuse->what, maker_of(statuses_, *jump)});
      return std::nullopt;
    }
    Culprit culprit = culprit_at(jump, &end, Inaccuracy::Kind::precision);
    if (jump) {
      culprit.fault.difference = matcher_.match_of(*jump).errors[side_].relative();
      culprit.inaccuracy = loss_at(*jump, std::move(error));
      return culprit;
    }
    const StepEvent* cast = end.casts[side_];
    if (cast != nullptr) error.dtype = cast->dtype;
    culprit.fault.difference = end.errors[side_];
    culprit.inaccuracy = {Inaccuracy::Kind::precision, std::move(error), cast,
                          end.had_collective && side_ == kCandidate};
    return culprit;
  }

  const Matcher& matcher_;
  const MatchStatuses& statuses_;
  const Ends& ends_;
  std::size_t side_;
  double working_unit_;
  std::set<Index> values_;
  std::map<Index, Errors> errors_;  // the largest up to each value
};

}  // namespace

bool was_skipped(const Matcher& matcher, const Ends& ends, Index step) {
  bool has_overflow = false;
  for (const std::size_t side : {kReference, kCandidate}) {
    const auto overflowed = [&](const EndComparison& end) { return end.overflowed[side] > 0; };
    if (std::ranges::none_of(ends, overflowed)) continue;
    has_overflow = true;
    const auto is_beyond_gradients = [&](const EndComparison& end) {
      const bool is_output = end.result.kind == ResultKind::output &&
                             !matcher.reference.values[end.sources.front()].is_backward();
      return overflowed(end) && (is_output || end.result.kind == ResultKind::update);
    };
    if (!matcher.side(side).has_event(StepEvent::Kind::overflow_check, step) ||
        std::ranges::any_of(ends, is_beyond_gradients))
      return false;
  }
  return has_overflow;
}

std::optional<Culprit> find_inaccuracy(const MatchStatuses& statuses, const Ends& ends,
                                       std::vector<remark::Any>& remarks) {
  for (const std::size_t side : {1U, 0U}) {
    if (auto fault = AccuracyTest(statuses, ends, side).overflow()) return fault;
  }
  // A lost twin begins again at the real values, and so hides how far they had strayed.
  const auto is_exact = [](const EndComparison& end) {
    return end.is_zero || end.result.kind == ResultKind::update ||
           end.result.difference <= kLargestTwinNoise;
  };
  if (!statuses.matcher().has_twins() || !std::ranges::all_of(ends, is_exact)) return std::nullopt;
  for (const std::size_t side : {1U, 0U}) {
    AccuracyTest test(statuses, ends, side);
    if (auto fault = test.inaccuracy(remarks)) return fault;
    if (auto fault = test.lost_update(remarks)) return fault;
  }
  return std::nullopt;
}

}  // namespace shardiff
