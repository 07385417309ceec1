// Holds a plain run to the twins of its capture. The capture's own real values, which are those of
// eager code, show how far rounding takes each tensor.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels.hpp"
#include "shardiff/numeric/sums.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

using Sums = decltype(Sketch::sums);

Sums minus(Sums a, const Sums& b) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] -= b[i];
  return a;
}

double norm_without_largest(Sums sums, Index left_out) {
  for (double& sum : sums) sum = square(sum);
  std::ranges::sort(sums);
  return std::sqrt(std::accumulate(sums.begin(), sums.end() - left_out, 0.0));
}

// All of these are absolute.
struct Reading {
  const TensorProbe* probe;
  double size;
  double eager;  // its distance from the twin
  double plain;
  double limit = 0;
  double factor = 1;  // of the twin, that is nearest to the plain run's values

  [[nodiscard]] bool is_wrong() const {
    return plain > limit || probe->plain.value_or(Sketch{}).non_finite > probe->eager.non_finite;
  }
  [[nodiscard]] double share(double error) const { return size > 0 ? error / size : 1; }
  [[nodiscard]] bool is_all_noise() const { return size <= kScatterOfFactor * eager; }
  [[nodiscard]] double root_of_count() const {
    return std::sqrt(static_cast<double>(probe->count));
  }
};

// State is measured by its change since `before`, if that is given.
Reading read(const TensorProbe& probe, const Sketch& plain_sketch, const TensorProbe* before) {
  const bool is_change = before != nullptr && before->plain && before->count == probe.count;
  const Sums twin = is_change ? minus(probe.twin.sums, before->twin.sums) : probe.twin.sums;
  const Sums eager = is_change ? minus(probe.eager.sums, before->eager.sums) : probe.eager.sums;
  const Sums plain = is_change ? minus(plain_sketch.sums, before->plain->sums) : plain_sketch.sums;
  // Adam's first steps are a gradient's sign, which rounding flips in a few elements.
  const Index flips = is_change ? std::min(kFlippedUpdates, probe.count / kFlippedUpdates) : 0;
  const double size = norm_without_largest(twin, 0);
  const double along = std::inner_product(plain.begin(), plain.end(), twin.begin(), 0.0);
  return {&probe,
          size,
          norm_without_largest(minus(eager, twin), flips),
          norm_without_largest(minus(plain, twin), flips),
          kPlainGrowth * unit_of(probe.dtype) * norm_without_largest(probe.twin.sums, 0),
          size > 0 ? along / square(size) : 1};
}

// `alike` are of one kind, step and rank.
void add_limits(const std::vector<Reading*>& alike) {
  std::vector<double> errors;
  double largest = 0;  // of an element
  for (const Reading* each : alike) {
    if (!each->is_all_noise()) errors.push_back(each->share(each->eager));
    largest = std::max(largest, each->size / each->root_of_count());
  }
  std::ranges::sort(errors);
  const double typical = errors.empty() ? 0 : errors[errors.size() / 2];
  for (Reading* each : alike) {
    const TensorProbe& probe = *each->probe;
    const double least = probe.step > 0 ? kCoarseKernelFactor : kFineKernelError;
    // One draw of an error may be a thousandth of the next, where there are few elements.
    const double luck = std::pow(kUnluckiestError, 1 / static_cast<double>(probe.count));
    const bool is_rough = each->share(each->eager) > kPlainGrowth * kFp32Unit;
    const double unlucky =
        is_rough ? std::min(luck * each->eager, kLargestStepLimit * each->size) : 0;
    // A gradient that is truly zero is what rounding leaves of its terms.
    const double like_others = largest * each->root_of_count();
    const bool is_zero =
        probe.kind == TensorProbe::Kind::gradient && each->size < kFp32Unit * like_others;
    const double size = is_zero ? like_others : each->size;
    each->limit = std::max(
        {each->limit, unlucky, least * size, kPlainGrowth * std::max(each->eager, typical * size)});
    if (is_zero) each->size = 0;
  }
}

// In the order of their ticks.
std::vector<Reading> readings_of(const StepGraph& graph) {
  std::vector<Reading> readings;
  std::map<std::pair<Index, std::string>, const TensorProbe*> latest;
  for (const TensorProbe& probe : graph.probes) {
    const bool is_kept =
        probe.kind == TensorProbe::Kind::weight || probe.kind == TensorProbe::Kind::state;
    const TensorProbe* before =
        is_kept ? std::exchange(latest[{probe.rank, probe.name}], &probe) : nullptr;
    if (probe.plain) readings.push_back(read(probe, *probe.plain, before));
  }
  std::map<std::tuple<TensorProbe::Kind, Index, Index>, std::vector<Reading*>> groups;
  for (Reading& each : readings)
    groups[{each.probe->kind, each.probe->step, each.probe->rank}].push_back(&each);
  for (const auto& [key, alike] : groups) add_limits(alike);
  std::ranges::stable_sort(readings, {}, [](const Reading& each) {
    return std::pair(each.probe->tick, each.probe->kind);
  });
  return readings;
}

std::string name_of(const TensorProbe& probe) {
  return probe.name + (probe.kind == TensorProbe::Kind::gradient ? ".grad" : "");
}

// Why a correct compilation could be that far off.
std::optional<gap::PlainRunDiffers::Why> doubt_about(const StepGraph& graph, const Reading& wrong,
                                                     const std::vector<Reading>& readings) {
  using enum gap::PlainRunDiffers::Why;
  using Event = StepEvent::Kind;
  const TensorProbe& probe = *wrong.probe;
  const auto has = [&](Event kind) {
    return std::ranges::any_of(graph.events, [&](const StepEvent& event) {
      const bool may_be_compiled = event.module || graph.regions[probe.region].call < 0;
      return event.kind == kind && event.step <= probe.step && may_be_compiled && event.count > 0;
    });
  };
  const auto is_other_input = [&](const Reading& each) {
    return each.probe->is_given() && each.probe->kind != TensorProbe::Kind::loss &&
           each.probe->region == probe.region && each.is_wrong();
  };
  if (probe.is_given() || std::ranges::any_of(readings, is_other_input)) return inputs;
  if (std::ranges::any_of(graph.regions, &CompiledRegion::draws)) return random_numbers;
  const bool is_coarse = wrong.share(wrong.limit) > kCoarseNoise;
  if (has(Event::near_tie) || (is_coarse && has(Event::choice))) return choices;
  if (wrong.share(wrong.plain) > kLargestStepLimit || wrong.plain <= wrong.limit)
    return std::nullopt;
  const bool is_after_backward = probe.kind != TensorProbe::Kind::output || probe.step > 0;
  if (has(Event::flipped) || (is_after_backward && has(Event::kink))) return kinks;
  // A steep loss turns rounding into one factor, which eager code may happen not to show.
  const auto has_its_factor = [&](const Reading& each) {
    const TensorProbe& other = *each.probe;
    return other.kind != probe.kind || other.tick != probe.tick || other.rank != probe.rank ||
           each.is_all_noise() || (each.factor - 1) / (wrong.factor - 1) > 1 / kEndGrowth;
  };
  const bool is_steep =
      probe.kind == TensorProbe::Kind::gradient && std::ranges::all_of(readings, has_its_factor);
  return is_coarse && (is_steep || has(Event::lost)) ? std::optional(rounding) : std::nullopt;
}

StepFault fault_for(const StepGraph& graph, std::size_t side, const Reading& wrong,
                    const std::vector<Reading>& readings) {
  const TensorProbe& probe = *wrong.probe;
  const CompiledRegion& region = graph.regions[probe.region];
  const bool is_output = probe.kind == TensorProbe::Kind::output;
  const bool is_gradient = probe.kind == TensorProbe::Kind::gradient;
  StepFault fault{in_module(region.call < 0 ? "" : graph.calls[region.call].module), name_of(probe),
                  is_output ? StepPass::forward : StepPass::update, probe.step + 1};
  if (is_gradient) fault.pass = StepPass::backward;
  if (region.call >= 0) fault.class_name = graph.calls[region.call].class_name;
  why::Miscompiled found{region.name, {wrong.share(wrong.plain), wrong.share(wrong.eager)}};
  for (const Reading& each : readings) {
    const TensorProbe& other = *each.probe;
    if (!each.is_wrong()) continue;
    if (other.tick == probe.tick && other.name == probe.name) fault.ranks.push_back(other.rank);
    if (!is_gradient && other.kind == TensorProbe::Kind::gradient && found.first_gradient.empty())
      found.first_gradient = name_of(other);
  }
  fault.side = side;
  fault.difference = wrong.share(wrong.plain);
  fault.cause = {Cause::miscompiled, Basis::recomputed, std::move(found)};
  fault.source = {FaultSource::Kind::compiled};
  fault.source->frames[side] = graph.frames_of(region.stack);
  return fault;
}

// A tensor counts where it was tested best. A few numbers, such as a loss, count only alone.
std::optional<PlainRun> account_of(const std::vector<Reading>& readings, std::size_t side) {
  std::map<std::tuple<bool, TensorProbe::Kind, Index, std::string>, double> best;
  Index count = 0;
  for (const Reading& each : readings) {
    const TensorProbe& probe = *each.probe;
    count += probe.is_given() ? 0 : 1;
    if (probe.is_given() || each.is_all_noise()) continue;
    const bool is_telling = probe.count >= kFewestForSlope;
    double& own =
        best.try_emplace({is_telling, probe.kind, probe.rank, probe.name}, HUGE_VAL).first->second;
    own = std::min(own, each.share(each.limit));
  }
  if (best.empty()) return std::nullopt;
  PlainRun account{side, count};
  for (const auto& [key, sensitivity] : best) {
    if (std::get<bool>(key) == std::get<bool>(best.rbegin()->first))
      account.sensitivity = std::max(account.sensitivity, sensitivity);
  }
  return account;
}

bool lacks_gradients(const StepGraph& graph) {
  const auto has_arrived = [](const ShardSummary& piece) { return !piece.arrived.empty(); };
  return std::ranges::any_of(graph.ends, has_arrived) &&
         std::ranges::count(graph.probes, TensorProbe::Kind::gradient, &TensorProbe::kind) == 0;
}

// No choice followed a twin there, so it shows what the near-ties are worth.
void remark_on_choices(const std::vector<Reading>& readings, StepJudgement& judgement) {
  const auto size = [](const Reading& each) {
    const bool counts = each.probe->kind == TensorProbe::Kind::gradient && !each.is_all_noise();
    return counts && each.is_wrong() ? each.share(each.plain) : 0;
  };
  if (const auto worst = std::ranges::max_element(readings, {}, size);
      worst != readings.end() && size(*worst) > 0)
    judgement.remarks.emplace_back(remark::OwnChoices{name_of(*worst->probe), size(*worst)});
}

}  // namespace

bool has_compiled_code(const StepGraph& graph) {
  return std::ranges::count(graph.events, StepEvent::Kind::compiled, &StepEvent::kind) > 0;
}

std::optional<StepFault> judge_plain_run(const StepGraph& graph, std::size_t side, bool is_required,
                                         StepJudgement& judgement) {
  const bool has_run = graph.plain_ranks == graph.rank_count();
  const auto readings = has_run ? readings_of(graph) : std::vector<Reading>{};
  if (!has_compiled_code(graph)) {
    remark_on_choices(readings, judgement);
    return std::nullopt;
  }
  const auto give_up = [&](gap::Any gap) {
    if (is_required) judgement.gaps.push_back(std::move(gap));
    return std::nullopt;
  };
  const gap::RanEagerly untested{side, !graph.regions.empty() && !has_run,
                                 graph.launch.is_verified};
  const auto wrong = std::ranges::find_if(readings, &Reading::is_wrong);
  const auto absent =
      std::ranges::find_if(graph.probes, [](const TensorProbe& each) { return !each.plain; });
  if (has_run && absent != graph.probes.end() &&
      (wrong == readings.end() || absent->tick <= wrong->probe->tick))
    return give_up(gap::PlainRunDiffers{name_of(*absent), gap::PlainRunDiffers::Why::absent});
  if (wrong != readings.end()) {
    const auto doubt = wrong->probe->region < 0 ? gap::PlainRunDiffers::Why::choices
                                                : doubt_about(graph, *wrong, readings);
    if (!doubt) return fault_for(graph, side, *wrong, readings);
    return give_up(
        gap::PlainRunDiffers{name_of(*wrong->probe), *doubt, wrong->share(wrong->plain)});
  }
  const auto account = account_of(readings, side);
  if (!account || graph.regions.empty() || lacks_gradients(graph)) return give_up(untested);
  judgement.plain_runs.push_back(*account);
  return std::nullopt;
}

}  // namespace shardiff
