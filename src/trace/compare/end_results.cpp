#include "end_results.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

#include "compare.hpp"
#include "shardiff/numeric/sums.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

double rms_of(const Whole& whole) {
  return std::sqrt(whole.sums.totals.squares / std::max(whole.count, 1.0));
}

bool has_partial_sums(const Whole& whole) {
  return std::ranges::any_of(whole.held,
                             [](const auto& each) { return !each.piece->partial.empty(); });
}

// What is stored whole has neither a loss scale nor clipping taken out.
double factor_on_whole(const WeightedShard& held) {
  const double stored = held.piece->sums.totals.magnitudes;
  return stored > 0 ? held.sums.totals.magnitudes / stored : 1;
}

// Whether a shard's values occur in the whole in the same order, as they do however it was cut.
bool keeps_order(const WeightedShard& shard, const WeightedShard& reference, double tolerance) {
  const auto& whole = reference.piece->whole;
  const double factor = factor_on_whole(shard) / factor_on_whole(reference);
  tolerance /= factor_on_whole(reference);
  auto next = whole.begin();
  return std::ranges::all_of(shard.piece->whole, [&](double value) {
    value *= factor;
    if (std::abs(value) <= tolerance) return true;
    next = std::find_if(next, whole.end(),
                        [&](double other) { return std::abs(other - value) <= tolerance; });
    if (next == whole.end()) return false;
    ++next;
    return true;
  });
}

// The largest distance that any of the sums shows. Sums by key cannot see values that changed
// places if the parameter began as a constant, so the others are used wherever they add up.
double gap_between(const SharedParameter& parameter, const Whole& a, const Whole& b) {
  double gap = distance(a.sums.by_key, b.sums.by_key);
  const bool all_whole = std::ranges::all_of(
      b.held, [&](const auto& each) { return each.piece->count == std::llround(a.count); });
  if (parameter.same_order && all_whole)
    gap = std::max(gap, distance(a.sums.by_position, b.sums.by_position));
  if (!has_partial_sums(a) && !has_partial_sums(b))
    gap = std::max(gap,
                   std::abs(std::sqrt(a.sums.totals.squares) - std::sqrt(b.sums.totals.squares)));
  return (a.sums.totals.non_finite > 0) == (b.sums.totals.non_finite > 0) ? gap : HUGE_VAL;
}

std::vector<Index> ranks_of(const std::vector<const WeightedShard*>& pieces) {
  std::set<Index> ranks;
  for (const auto* each : pieces) ranks.insert(each->piece->rank);
  return {ranks.begin(), ranks.end()};
}

// Holds one end result to a tolerance, and says what is wrong with it.
class EndTest {
 public:
  EndTest(const SharedParameter& parameter, const std::array<Whole, 2>& pair, double tolerance)
      : parameter_(parameter),
        own_(pair[0]),
        theirs_(pair[1]),
        tolerance_(tolerance),
        gap_(gap_between(parameter, own_, theirs_)) {
    for (const auto& equal : equal_classes(theirs_, 2 * tolerance)) {
      const auto copies = std::max<Index>(std::llround(1 / equal.front()->weight), 1);
      replicas_differ_ = replicas_differ_ || std::ssize(equal) % copies != 0;
      if (distance(own_.sums.by_key, equal.front()->sums.by_key) > tolerance)
        suspects_.insert(suspects_.end(), equal.begin(), equal.end());
    }
  }

  [[nodiscard]] double gap() const { return gap_; }
  [[nodiscard]] bool passes() const {
    return gap_ <= tolerance_ && !replicas_differ_ && !is_reordered();
  }

  [[nodiscard]] Mismatch mismatch(const std::string& tensor, StepPass pass, Index step) const {
    Mismatch found{
        {in_module(owner_of(parameter_.name)), tensor, pass, step + 1, ranks_of(suspects_)}};
    StepFault& fault = found.fault;
    double worst = gap_;
    for (const auto* each : suspects_) {
      if (each->piece->count == std::llround(own_.count))
        worst = std::max(worst, distance(own_.sums.by_key, each->sums.by_key));
    }
    if (own_.size() > 0 && std::isfinite(worst)) fault.difference = worst / own_.size();
    if (own_.is_absent() || theirs_.is_absent()) {
      found.is_absent = true;
      fault.side = own_.is_absent() ? kReference : kCandidate;
      fault.difference.reset();
    } else if (!std::isfinite(gap_)) {
      found.is_non_finite = true;
      fault.side = own_.sums.totals.non_finite > 0 ? kReference : kCandidate;
    } else if (replicas_differ_) {
      found.replicas_differ = true;
      found.partial_terms = partial_terms();
    } else if (gap_ <= tolerance_) {
      found.is_reordered = true;
    } else {
      fault.factor = one_factor();
    }
    return found;
  }

 private:
  [[nodiscard]] bool is_reordered() const {
    const auto& whole = own_.first().whole;
    if (own_.held.size() != 1 || whole.empty() || has_partial_sums(theirs_) ||
        own_.first().shape.size() != 1 || !is_constant(parameter_.reference.sums))
      return false;
    return !std::ranges::all_of(theirs_.held, [&](const auto& each) {
      return keeps_order(each, own_.held.front(), tolerance_);
    });
  }

  // Both kinds of sum must show it, since a constant's gradient has only one sum by key.
  [[nodiscard]] std::optional<double> one_factor() const {
    const double factor = best_factor(own_.sums.by_key, theirs_.sums.by_key);
    const double tolerance = tolerance_ * std::max(std::abs(factor), 1.0);
    if (factor == 0 || own_.size() < 4 * tolerance_ ||
        distance(own_.sums.by_key, theirs_.sums.by_key, factor) > tolerance)
      return std::nullopt;
    const bool fits =
        parameter_.same_order && std::abs(theirs_.first().count - own_.count) < 0.5
            ? distance(own_.sums.by_position, theirs_.sums.by_position, factor) <= tolerance
            : replicas_differ_ || has_partial_sums(theirs_) ||
                  std::abs((std::abs(factor) * std::sqrt(own_.sums.totals.squares)) -
                           std::sqrt(theirs_.sums.totals.squares)) <= tolerance;
    return fits ? std::optional(factor) : std::nullopt;
  }

  // The whole is the mean of the replicas, so their sum is a whole number of times that.
  [[nodiscard]] Index partial_terms() const {
    const auto factor = one_factor();
    const double terms = factor ? 1 / *factor : 0;
    const bool adds_up = terms > 0.5 && std::abs(terms - std::round(terms)) * own_.size() <=
                                            tolerance_ * square(terms);
    return adds_up ? std::llround(terms) : 0;
  }

  const SharedParameter& parameter_;
  const Whole& own_;
  const Whole& theirs_;
  double tolerance_;
  double gap_;
  bool replicas_differ_ = false;
  std::vector<const WeightedShard*> suspects_;
};

bool same_bits(const std::array<Whole, 2>& pair, double gap) {
  const Totals& a = pair[0].sums.totals;
  const Totals& b = pair[1].sums.totals;
  return gap <= kTwinLimit * pair[0].size() && std::abs(a.bits - b.bits) < 0.5 &&
         std::abs(a.error_squares - b.error_squares) <= kLargestTwinNoise * a.error_squares;
}

EndComparison describe_end(const SharedParameter& parameter, const std::array<Whole, 2>& pair,
                           ResultKind kind, Index step, double gap, double tolerance) {
  const double size = pair[0].size();
  EndComparison comparison{{parameter.name, kind, step + 1}};
  comparison.result.verdict = same_bits(pair, gap) ? Verdict::identical : Verdict::rounding;
  comparison.is_zero = size <= tolerance / kLargestStepLimit / 2;
  const double unit = std::max(size, tolerance);
  comparison.result.difference = unit > 0 ? gap / unit : 0;
  comparison.limit_on_values = comparison.result.limit = unit > 0 ? tolerance / unit : 0;
  for (const std::size_t side : {0U, 1U}) {
    const Totals& totals = pair[side].sums.totals;
    const double norm = std::max(std::sqrt(pair[0].sums.totals.squares), tolerance);
    comparison.errors[side] = norm > 0 ? std::sqrt(totals.error_squares) / norm : 0;
    comparison.overflowed[side] = totals.overflowed;
    comparison.dtypes[side] = pair[side].first().dtype;
  }
  if (std::abs(pair[0].sums.totals.bits - pair[1].sums.totals.bits) < 0.5)
    comparison.shown_by_bits = kSeenInBits * unit_of(comparison.dtypes[0]);
  if (pair[0].sums.totals.non_finite > 0) comparison.result.verdict = Verdict::inconclusive;
  return comparison;
}

bool is_stepped(const Whole& gradient) {
  return std::ranges::any_of(gradient.held,
                             [](const auto& each) { return each.piece->seen_by_optimizer; });
}

// One that is all noise, and tiny beside the others, is truly zero, as a key's bias's is. It is
// measured against the others. Any other is measured against itself, however noisy it is.
std::optional<EndResult::Tested> how_well_tested(const Whole& gradient, double gap,
                                                 double tolerance, double largest, bool has_noise) {
  const double size = gradient.size();
  const bool is_noise = size <= tolerance / kLargestStepLimit / 2;
  if (size == 0 || (is_noise && !has_noise)) return std::nullopt;
  const double unit =
      is_noise && size < kWantedSensitivity * largest && size < kEndGrowth * gap ? largest : size;
  return EndResult::Tested{tolerance / unit, gap / unit};
}

double change_between(const EndSums& a, const EndSums& b, bool has_one_piece) {
  return std::max(distance(a.by_key, b.by_key),
                  has_one_piece ? distance(a.by_position, b.by_position) : 0);
}

void measure_against_update(const SharedParameter& parameter, const std::array<Whole, 2>& pair,
                            double change, const std::array<std::string, 2>& stepped_in,
                            EndComparison& comparison) {
  EndResult& result = comparison.result;
  const double ratio = pair[0].size() / change;
  result.difference *= ratio;
  result.limit *= ratio;
  result.tested = {result.limit, result.difference};
  if (comparison.shown_by_bits) *comparison.shown_by_bits *= ratio;
  // A narrow copy of a master weight is as far from its twin, but loses nothing for good.
  const double moved =
      change_between(parameter.reference.sums, pair[0].sums, pair[0].held.size() == 1);
  for (const std::size_t side : {kReference, kCandidate}) {
    if (stepped_in[1 - side].empty() ||
        unit_of(stepped_in[side]) <= std::max(unit_of(stepped_in[1 - side]), kFp32Unit))
      continue;
    comparison.lost_of_update[side] = std::sqrt(pair[side].sums.totals.error_squares) / moved;
    comparison.dtypes = stepped_in;
  }
}

void add_ancestry(const Matcher& matcher, const std::array<Whole, 2>& pair,
                  EndComparison& comparison) {
  using enum StepEvent::Kind;
  for (const std::size_t side : {0U, 1U}) {
    const StepGraph& graph = matcher.side(side);
    for (const auto& each : pair[side].held) {
      const Ancestry& from = each.piece->from;
      auto& sources = comparison.sources;
      if (side == 0) sources.insert(sources.end(), from.values.begin(), from.values.end());
      comparison.is_random = comparison.is_random || graph.event_in(from, random) != nullptr;
      if (side == kCandidate && from.has_collective) comparison.had_collective = true;
      if (const auto* event = graph.event_in(from, cast)) comparison.casts[side] = event;
    }
  }
}

}  // namespace

EndJudge::EndJudge(const Matcher& matcher, const ShardIndex& in_reference,
                   const ShardIndex& in_candidate, const std::vector<SharedParameter>& parameters)
    : matcher_(matcher),
      pieces_{&in_reference, &in_candidate},
      parameters_(parameters),
      gradient_gaps_(parameters.size()),
      drift_(parameters.size()),
      has_gradient_(parameters.size()),
      stepped_in_(parameters.size()) {
  for (const auto& parameter : parameters) latest_.push_back(parameter.reference.sums);
  for (const StepGraph* graph : {&matcher.reference, &matcher.candidate}) {
    for (const auto& unread : graph->unread) unread_.emplace(unread.name, unread.step);
  }
}

std::optional<EndJudge::Pair> EndJudge::wholes(const SharedParameter& parameter,
                                               ShardSummary::Kind kind, Index step,
                                               bool unclipped) const {
  if (parameter.is_buffer) return std::nullopt;
  Pair pair;
  for (const std::size_t side : {0U, 1U}) {
    const Whole& start = side == 0 ? parameter.reference : parameter.candidate;
    pair[side] =
        add_up(matcher_.side(side), start, pieces_[side]->later(start, kind, step), unclipped);
    const bool is_unread = unread_.contains({start.first().names.front(), step});
    if (is_unread && (kind == ShardSummary::Kind::gradient || pair[side].count < start.count - 0.5))
      return std::nullopt;
  }
  if (kind == ShardSummary::Kind::update && (pair[0].held.empty() || pair[1].held.empty()))
    return std::nullopt;
  // With no backward pass on one side, or no gradient for this parameter, that side has zeros.
  static const ShardSummary kAbsent{.absent = true};
  for (auto& whole : pair) {
    if (whole.held.empty()) whole.held.push_back({&kAbsent, {}, 1, 0});
  }
  return pair[0].is_absent() && pair[1].is_absent() ? std::nullopt : std::optional(std::move(pair));
}

Noise EndJudge::noise_before(const Pair& pair) const {
  Noise noise = parameter_noise_;
  for (const auto& each : pair[0].held) {
    const ShardSummary& piece = *each.piece;
    noise.include(matcher_.noise(kReference).in(piece));
    for (const Index source : piece.from.values) noise.include(matcher_.match_of(source).noise);
  }
  for (const auto& each : pair[1].held) noise.include(matcher_.noise(kCandidate).in(*each.piece));
  return noise;
}

double EndJudge::drift_of(const std::string& name) const {
  const auto found = std::ranges::find(parameters_, name, &SharedParameter::name);
  return found == parameters_.end() ? std::reduce(drift_.begin(), drift_.end())
                                    : drift_[found - parameters_.begin()];
}

Ends EndJudge::gradients(Index step, std::vector<gap::Any>& gaps) {
  std::vector<std::optional<Pair>> pairs;
  double largest_rms = 0;
  std::map<std::string, double> largest_in_module;
  const bool is_clipped = was_clipped(matcher_.reference, step);
  Noise clipped;  // clipping spreads every gradient's noise over all of them
  for (const auto& parameter : parameters_) {
    const auto& pair = pairs.emplace_back(wholes(parameter, ShardSummary::Kind::gradient, step));
    if (!pair) continue;
    largest_rms = std::max(largest_rms, rms_of((*pair)[0]));
    double& in_module = largest_in_module[owner_of(parameter.name)];
    in_module = std::max(in_module, rms_of((*pair)[0]));
    if (is_clipped && matcher_.reference.has_twins) clipped.include(noise_before(*pair));
  }
  const auto is_used = [](const std::optional<Pair>& pair) {
    return pair && std::ranges::any_of(*pair, is_stepped);
  };
  const bool some_are_used = std::ranges::any_of(pairs, is_used);
  left_over_.clear();
  // The norm may pass through Python, where nothing follows it.
  for (const std::size_t side : {kReference, kCandidate}) {
    if (is_clipped) clipped.include(matcher_.noise(side).in_numbers(step));
  }
  const bool clips_are_known = !is_clipped || (has_known_clip(matcher_.reference, step) &&
                                               has_known_clip(matcher_.candidate, step));
  Ends comparisons;
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    gradient_gaps_[i] = 0;
    const auto& pair = pairs[i];
    if (!pair) continue;
    const SharedParameter& parameter = parameters_[i];
    if (some_are_used && !is_used(pair)) {
      left_over_.insert(parameter.first_name);
      continue;
    }
    const Whole& own = (*pair)[0];
    Noise noise = noise_before(*pair);
    noise.include(clipped);
    // A gradient whose terms cancel, as a key bias's do, has the noise of those terms. Its
    // module's weight has much the same terms.
    const double root = std::sqrt(own.count);
    const bool is_vector = own.first().shape.size() <= 1;
    const double terms =
        std::max(own.size(), noise.size > kTwinLimit && is_vector
                                 ? largest_in_module[owner_of(parameter.name)] * root
                                 : 0);
    const double real_error = std::sqrt(own.sums.totals.error_squares);
    const double usual =
        std::max({noise.limit(kEndGrowth, 0) * terms, noise.lost ? kEndGrowth * real_error : 0,
                  kZeroGradient * largest_rms * root});
    const double widest = std::max(usual, matcher_.twin_error_beside(real_error, own.size()));
    const double tolerance =
        widest > usual && !EndTest(parameter, *pair, usual).passes() ? widest : usual;
    const EndTest test(parameter, *pair, tolerance);
    // Skip a mismatch when the shards' sizes do not add up.
    if (!test.passes() && !parameter.adds_up) continue;
    EndComparison& comparison = comparisons.emplace_back(
        describe_end(parameter, *pair, ResultKind::gradient, step, test.gap(), tolerance));
    add_ancestry(matcher_, *pair, comparison);
    gradient_gaps_[i] = test.gap();
    has_gradient_[i] = has_gradient_[i] || !comparison.is_zero;
    stepped_in_[i] = {own.first().stepped_in, (*pair)[1].first().stepped_in};
    comparison.is_exactly_zero = own.sums.totals.magnitudes == 0 && !own.is_absent();
    comparison.is_stepped = is_stepped(own);
    comparison.result.tested = how_well_tested(own, test.gap(), widest, largest_rms * root,
                                               noise.size > kLargestTwinNoise);
    comparison.is_right_unclipped = test.passes();
    if (test.passes()) continue;
    comparison.result.verdict = Verdict::defect;
    const Pair before = wholes(parameter, ShardSummary::Kind::gradient, step, true).value_or(*pair);
    const double unclipping = own.size() > 0 ? before[0].size() / own.size() : 1;
    const EndTest unclipped(parameter, before, tolerance * unclipping);
    comparison.is_right_unclipped = unclipped.passes();
    const bool shows_unclipped = !unclipped.passes() && clips_are_known;
    comparison.mismatch = (shows_unclipped ? unclipped : test)
                              .mismatch(parameter.name + ".grad", StepPass::backward, step);
    if (shows_unclipped && before[0].size() > 0)
      comparison.result.difference = unclipped.gap() / before[0].size();
  }
  if (!clips_are_known) look_past_clip(comparisons, step);
  if (is_clipped && std::ranges::none_of(comparisons, &EndComparison::is_wrong))
    test_before_clip(comparisons, step, gaps);
  return comparisons;
}

// Other factors than the reference's prove nothing, since one may also take out a loss scale or
// average over the ranks. But the norm that was clipped must have been the same.
void EndJudge::test_before_clip(Ends& gradients, Index step, std::vector<gap::Any>& gaps) const {
  if (!matcher_.candidate.has_operators() || !has_known_clip(matcher_.reference, step)) return;
  const ClipNumbers numbers(matcher_.candidate, step);
  std::vector<std::pair<const SharedParameter*, Pair>> unclipped;
  double squares = 0;
  for (const EndComparison& each : gradients) {
    const auto& parameter =
        *std::ranges::find(parameters_, each.result.name, &SharedParameter::name);
    const auto pair = wholes(parameter, ShardSummary::Kind::gradient, step, true).value_or(Pair{});
    squares += parameter.name == parameter.first_name ? pair[0].sums.totals.squares : 0;
    unclipped.emplace_back(&parameter, pair);
  }
  bool is_in_doubt = false;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    EndComparison& each = gradients[i];
    const auto& [parameter, pair] = unclipped[i];
    if (each.is_zero) continue;
    const double limit = std::max(2 * each.result.limit, kClipEpsilon);
    const double factor = pair[0].first().clip;
    const double inverse = 1 / factor;
    const bool is_mean = std::abs(inverse - std::round(inverse)) <= kTwinLimit * inverse;
    const EndTest test(*parameter, pair, limit * pair[0].size());
    if (is_mean || test.passes() ||
        numbers.has_any({factor, inverse, squares, std::sqrt(squares)}, limit))
      continue;
    const ShardSummary& theirs = pair[1].first();
    if (theirs.clip == 1 || theirs.clipped_in_python) {
      is_in_doubt = true;
      continue;
    }
    each.mismatch = test.mismatch(parameter->name + ".grad", StepPass::backward, step);
    each.mismatch->is_hidden_by_clip = true;
    each.is_right_unclipped = false;
    each.result.verdict = Verdict::defect;
    each.result.difference = test.gap() / pair[0].size();
  }
  if (is_in_doubt) gaps.emplace_back(gap::OtherNorm{});
}

// One wrong gradient changes the norm, and so gives all others one factor. Those are not at fault.
void EndJudge::look_past_clip(Ends& gradients, Index step) const {
  std::vector<double> factors;
  for (const auto& each : gradients) {
    if (const auto factor = each.mismatch ? each.mismatch->fault.factor : std::nullopt)
      factors.push_back(*factor);
  }
  if (factors.empty()) return;
  std::ranges::sort(factors);
  const double usual = factors[factors.size() / 2];
  Ends revised = gradients;
  Index right = 0;
  Index wrong = 0;
  for (auto& each : revised) {
    const auto& parameter =
        *std::ranges::find(parameters_, each.result.name, &SharedParameter::name);
    auto pair = wholes(parameter, ShardSummary::Kind::gradient, step);
    if (!pair || each.is_zero) continue;
    (*pair)[1] = times((*pair)[1], 1 / usual);
    const EndTest test(parameter, *pair, 2 * each.result.limit * (*pair)[0].size());
    each.is_right_unclipped = test.passes();
    ++(test.passes() ? right : wrong);
    if (test.passes()) continue;
    each.mismatch = test.mismatch(parameter.name + ".grad", StepPass::backward, step);
    each.mismatch->fault.observation = seen::SpreadByClip{usual};
  }
  const bool some_passed = std::ranges::any_of(
      gradients, [](const EndComparison& each) { return !each.is_wrong() && !each.is_zero; });
  if (wrong > 0 && right > wrong && !some_passed) gradients = std::move(revised);
}

Ends EndJudge::updates(Index step) {
  OptimizerStep most{step, 0, 0};
  for (const auto& each : matcher_.reference.optimizer_steps) {
    if (each.step == step)
      most = {step, std::max(most.rate, each.rate), std::max(most.gain, each.gain)};
  }
  if (most.rate == 0) most = {step, 1, 1};  // an update with no optimizer
  Ends comparisons;
  Noise rate_noise = matcher_.noise(kReference).in_numbers(step);
  rate_noise.include(matcher_.noise(kCandidate).in_numbers(step));
  double gaps = 0;
  double sizes = 0;
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const SharedParameter& parameter = parameters_[i];
    const auto pair = wholes(parameter, ShardSummary::Kind::update, step);
    if (!pair || !parameter.adds_up) continue;
    const Whole& own = (*pair)[0];
    Noise noise = matcher_.noise(kReference).in_update(step, own.first().dtype);
    noise.include(matcher_.noise(kCandidate).in_update(step, (*pair)[1].first().dtype));
    // Adam divides by the gradient's size, so it magnifies the noise in one that is nearly zero.
    // But it moves no element by much more than its rate.
    const double coherence = own.size() / std::max(std::sqrt(own.sums.totals.squares), 1e-300);
    drift_[i] +=
        kEndGrowth * (std::min(most.gain * gradient_gaps_[i],
                               most.rate * std::sqrt(own.count) * std::max(coherence, 1.0)) +
                      (noise.size * own.size()));
    const double change =
        change_between(std::exchange(latest_[i], own.sums), own.sums, own.held.size() == 1);
    drift_[i] += rate_noise.limit(kEndGrowth, 0) * change;
    const double tolerance = (kStartLimit * own.size()) + drift_[i];
    const EndTest test(parameter, *pair, tolerance);
    EndComparison& comparison = comparisons.emplace_back(
        describe_end(parameter, *pair, ResultKind::update, step, test.gap(), tolerance));
    comparison.is_exactly_zero = change <= kStartLimit * own.size();
    // A bias that began at zero and has no true gradient stays all noise.
    comparison.is_zero =
        comparison.is_zero || (!has_gradient_[i] && parameter.reference.size() == 0);
    if (has_gradient_[i] && !comparison.is_exactly_zero)
      measure_against_update(parameter, *pair, change, stepped_in_[i], comparison);
    parameter_noise_.lost = parameter_noise_.lost || noise.lost;
    if (test.passes()) {
      gaps += square(test.gap());
      sizes += square(own.size());
      if (own.size() > 0 && own.first().shape.size() > 1)
        parameter_noise_.include({test.gap() / own.size()});
      continue;
    }
    comparison.result.verdict = Verdict::defect;
    comparison.mismatch = test.mismatch(parameter.name, StepPass::update, step);
    if (auto& difference = comparison.mismatch->fault.difference;
        difference && comparison.result.tested)
      *difference *= own.size() / change;
  }
  if (sizes > 0) parameter_noise_.include({std::sqrt(gaps / sizes)});
  return comparisons;
}

}  // namespace shardiff
