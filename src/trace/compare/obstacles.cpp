// Why two runs cannot be compared.
#include <algorithm>
#include <numeric>

#include "../align/batches.hpp"
#include "../locate/slices.hpp"
#include "compare.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

std::vector<double> centred(std::span<const double> sums) {
  const double mean =
      std::accumulate(sums.begin(), sums.end(), 0.0) / static_cast<double>(sums.size());
  std::vector<double> rest(sums.begin(), sums.end());
  for (double& sum : rest) sum -= mean;
  return rest;
}

// As those of a slightly older checkpoint are. A few sums may be so by chance.
bool are_related(const SharedParameter& parameter) {
  constexpr std::size_t kFewestSums = 8;
  const Shape& shape = parameter.reference.first().shape;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    const auto own = joined_margin(parameter.reference, shape, dim);
    const auto theirs = joined_margin(parameter.candidate, shape, dim);
    if (own.size() < kFewestSums || theirs.empty()) continue;
    const auto a = centred(own);
    if (distance(a, centred(theirs)) < kUnrelated / 2 * distance(a, a, 0)) return true;
  }
  return false;
}

// The norm of n draws scatters by about 1 / sqrt(n) of itself.
bool is_another_draw(const SharedParameter& parameter) {
  const Whole& own = parameter.reference;
  const Whole& theirs = parameter.candidate;
  const double ratio = std::sqrt(theirs.sums.totals.squares / own.sums.totals.squares);
  return !parameter.is_buffer && theirs.count > own.count - 0.5 &&
         !has_unequal_replicas(parameter) &&
         (own.count < 2 || (!is_constant(own.sums) && !is_constant(theirs.sums))) &&
         theirs.sums.totals.non_finite == 0 &&
         std::abs(std::log(ratio)) <= kSigmasOfDraw / std::sqrt(own.count) &&
         !are_related(parameter);
}

Index more_writes(const SharedParameter& parameter) {
  return parameter.candidate.first().writes - parameter.reference.first().writes;
}

// Where most agree, the rest may be a new head, or a layer that was never loaded. Loading writes a
// parameter once more, so that layer then stands out from the others.
Strings unseeded_parameters(const Matcher& matcher, const Starts& starts) {
  Strings names;
  Index drawn = 0;
  std::set<Index> writes_if_equal;
  std::set<Index> writes_if_other;
  for (const SharedParameter& parameter : starts.shared) {
    const bool differs = parameter.comparison.is_wrong();
    if (!parameter.adds_up || parameter.is_buffer ||
        (!differs && is_constant(parameter.reference.sums)))
      continue;
    if (differs && !is_another_draw(parameter)) return {};
    if (differs) names.push_back(parameter.name);
    (differs ? writes_if_other : writes_if_equal).insert(more_writes(parameter));
    ++drawn;
  }
  const bool has_other_seed = matcher.reference.seed != matcher.candidate.seed &&
                              !matcher.reference.seed.empty() && !matcher.candidate.seed.empty();
  const bool was_left_out = !std::ranges::includes(writes_if_equal, writes_if_other);
  const bool nearly_all = 4 * std::ssize(names) >= 3 * drawn;
  return nearly_all || (has_other_seed && !was_left_out) ? names : Strings{};
}

}  // namespace

bool has_unequal_replicas(const SharedParameter& parameter) {
  const auto& held = parameter.candidate.held;
  return std::ranges::any_of(held, [&](const WeightedShard& each) {
    return each.piece->count == std::llround(parameter.reference.count) &&
           each.replica_class != held.front().replica_class;
  });
}

std::optional<gap::Any> doubt_about_starts(const Matcher& matcher, const Starts& starts) {
  const LaunchFacts& launch = matcher.reference.launch;
  if (launch.is_loaded_only_here || std::ranges::none_of(starts.shared, [](const auto& each) {
        return each.comparison.is_wrong();
      }))
    return std::nullopt;
  if (launch.skipped > 0 && matcher.candidate.launch.skipped > 0 &&
      matcher.reference.rank_count() != matcher.candidate.rank_count())
    return gap::SkippedSteps{};
  const Strings names = launch.unfollowed_weights.empty() ? unseeded_parameters(matcher, starts)
                                                          : launch.unfollowed_weights;
  return names.empty() ? std::nullopt : std::optional<gap::Any>(gap::Unseeded{names});
}

bool must_have_same_data(const Matcher& matcher) {
  return matcher.reference.launch.is_verified && matcher.candidate.launch.is_verified &&
         matcher.reference.rank_count() == matcher.candidate.rank_count();
}

std::optional<gap::Any> noise_doubt(const Matcher& matcher, const Ends& ends,
                                    const StepFault& fault, bool is_explained) {
  if (const Strings& guessed = matcher.reference.launch.guessed_layouts;
      !guessed.empty() && fault.pass == StepPass::forward && fault.step == 1 && !fault.factor)
    return gap::GuessedLayouts{guessed};
  double largest_limit = 0;
  double least_limit = HUGE_VAL;  // of the wrong ones
  double largest_error = 0;
  double worst = 0;
  for (const EndComparison& end : ends) {
    if (end.is_zero) continue;
    largest_limit = std::max(largest_limit, end.result.limit);
    largest_error = std::max(largest_error, end.errors[kReference]);
    if (!end.is_wrong()) continue;
    worst = std::max(worst, end.result.difference);
    least_limit = std::min(least_limit, end.result.limit);
  }
  const double difference = fault.difference.value_or(worst);
  gap::WithinNoise doubt{fault.tensor, difference, false};
  // Once coarse updates have parted the weights, ReLUs and poolings choose otherwise, and whole
  // rows change. Only one factor stands out from that.
  if (!matcher.has_twins() && fault.step > 1 && largest_limit >= kLargestStepLimit &&
      !fault.factor && fault.pass == StepPass::backward)
    return doubt;
  // Limits also grow after a small fault. Then the results that it reached first are held to fp64.
  const bool is_lost = !matcher.has_twins() ||
                       matcher.reference.has_event(StepEvent::Kind::lost, fault.step - 1) ||
                       matcher.candidate.has_event(StepEvent::Kind::lost, fault.step - 1);
  const bool is_exact = !is_lost && least_limit <= kLargestTwinNoise;
  if (largest_limit > kLargestTwinNoise && !is_exact) {
    const double most = std::clamp(kUnforeseenNoise * largest_limit,
                                   is_lost ? kUnseenConditioning : 0, kLargestStepLimit);
    // Noise on one number is a factor too.
    const bool is_slight = largest_limit < kCoarseNoise && worst <= kEndGrowth * largest_limit;
    if (is_explained ? is_slight : worst <= most || difference <= most) return doubt;
  }
  if (is_explained) return std::nullopt;
  // One operator in fp32 may be ill-conditioned, inside a model whose own rounding hides that.
  if (matcher.has_twins() &&
      matcher.reference.has_event(StepEvent::Kind::singular, fault.step - 1) && worst > 0 &&
      worst <= twin_error_at_most(largest_error, kFp32Unit))
    return gap::WithinNoise{fault.tensor, difference, true};
  return std::nullopt;
}

void add_obstacles(const Matcher& matcher, Index step, std::vector<gap::Any>& gaps) {
  const auto add = [&](gap::Any gap) {
    if (std::ranges::count(gaps, gap.index(), &gap::Any::index) == 0)
      gaps.push_back(std::move(gap));
  };
  if (const auto input = other_data(matcher, step, kEveryCall)) {
    add(gap::OtherData{step + 1, *input});
  } else if (const double ratio = batch_ratio(matcher, step); ratio >= kLargerBatch) {
    add(gap::MoreData{step + 1, ratio});
  }
  const auto is_of_data = [](const gap::Any& each) {
    return std::holds_alternative<gap::OtherData>(each) ||
           std::holds_alternative<gap::MoreData>(each);
  };
  if (const StepGraph& graph = matcher.candidate;
      graph.launch.is_verified && !graph.calls.empty() && std::ranges::any_of(gaps, is_of_data)) {
    const auto frames = graph.frames_of(graph.calls.front().stack);
    add(gap::NotFollowed{frames.empty() ? std::nullopt : std::optional(frames.front()), step + 1});
  }
  for (const std::size_t side : {kReference, kCandidate}) {
    for (const StepEvent& event : matcher.side(side).events) {
      if (event.kind == StepEvent::Kind::random && event.step == step && event.module)
        add(gap::RandomNumbers{event.module});
    }
  }
}

}  // namespace shardiff
