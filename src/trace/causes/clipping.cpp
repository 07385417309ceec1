// Tells a clip's fault from the factors that it applied, and the norms that it could have seen.
#include <cmath>

#include "../compare/compare.hpp"
#include "hypotheses.hpp"

namespace shardiff {
namespace {

struct ClippedNorms {
  double whole = 0;  // the squares of the reference's gradients
  double factor = 1;
  std::map<Index, double> local;  // those of each rank's
  std::map<Index, double> factors;
};

ClippedNorms norms_of(const DiagnosisContext& context) {
  ClippedNorms norms;
  for (const auto& parameter : context.parameters) {
    const auto pair = context.gradients(parameter);
    if (pair[0].held.empty()) continue;
    norms.whole += pair[0].sums.totals.squares;
    norms.factor = std::min(norms.factor, pair[0].first().clip);
    for (const auto& each : pair[1].held) {
      norms.local[each.piece->rank] += each.sums.totals.squares;
      if (!each.piece->absent) norms.factors[each.piece->rank] = each.piece->clip;
    }
  }
  return norms;
}

StepFault fault_in_clip(Index step) {
  return {{Place::Kind::clip}, "every gradient", StepPass::backward, step + 1};
}

// Clipping leaves whatever it measured with the same norm: the limit.
std::optional<StepFault> local_clip_fault(const DiagnosisContext& context, double noise) {
  std::array<double, 2> wholes{};
  std::map<Index, double> local;
  for (const auto& parameter : context.parameters) {
    const auto pair = context.wholes(parameter, ShardSummary::Kind::gradient, context.step, false);
    for (const std::size_t side : {0U, 1U}) wholes[side] += pair[side].sums.totals.squares;
    for (const auto& each : pair[1].held) local[each.piece->rank] += each.sums.totals.squares;
  }
  const auto has_the_limit = [&](double squares) {
    return std::abs(std::sqrt(squares / wholes[0]) - 1) <= std::max(noise, kClipEpsilon);
  };
  if (has_the_limit(wholes[1]) || local.size() < 2 ||
      !std::ranges::all_of(local, [&](const auto& entry) { return has_the_limit(entry.second); }))
    return std::nullopt;
  StepFault fault = fault_in_clip(context.step);
  for (const auto& entry : local) fault.ranks.push_back(entry.first);
  fault.difference = std::abs(std::sqrt(wholes[1] / wholes[0]) - 1);
  return fault;
}

// The ranks clipped by other factors, and yet end with equal gradients. So a reduction came later.
bool clips_before_reducing(const DiagnosisContext& context, const Culprit& culprit) {
  if (culprit.mismatch() == nullptr || !culprit.mismatch()->replicas_differ) return false;
  const EndResult& gradient = culprit.end->result;
  const auto pair = context.wholes(context.parameter(gradient.name), ShardSummary::Kind::gradient,
                                   context.step, false);
  std::set<double> factors;
  for (const auto& each : pair[1].held) factors.insert(each.piece->clip);
  return factors.size() > 1 &&
         equal_classes(pair[1], 2 * gradient.limit * pair[0].size()).size() == 1;
}

}  // namespace

StepFault clip_fault(const DiagnosisContext& context) {
  const ClippedNorms norms = norms_of(context);
  StepFault fault = fault_in_clip(context.step);
  seen::ClipFactors factors{norms.factor, {}};
  for (const auto& [rank, factor] : norms.factors) {
    const double difference = std::abs((factor / norms.factor) - 1);
    if (difference > kTwinLimit) fault.ranks.push_back(rank);
    fault.difference = std::max(fault.difference.value_or(0), difference);
    factors.ranks.push_back(factor);
  }
  fault.observation = std::move(factors);
  return fault;
}

std::optional<StepCause> clip_norm_cause(const DiagnosisContext& context, Culprit& /*culprit*/) {
  const ClippedNorms norms = norms_of(context);
  double all = 0;
  for (const auto& [rank, squares] : norms.local) all += squares;
  // If the reference was clipped, its factor times its norm is the limit.
  const auto clips_by = [&](auto squares_on) {
    return norms.factor < 1 &&
           std::ranges::all_of(
               norms.factors,
               [&](const auto& entry) {
                 const double factor =
                     norms.factor * std::sqrt(norms.whole / squares_on(entry.first));
                 return std::abs((std::min(factor, 1.0) / entry.second) - 1) < kClipEpsilon;
               });
  };
  if (clips_by([&](Index /*rank*/) { return norms.whole; })) return std::nullopt;
  if (clips_by([&](Index rank) { return norms.local.at(rank); }))
    return StepCause{Cause::missing_reduction, Basis::recomputed, why::ClipsByOwnNorm{}};
  if (clips_by([&](Index /*rank*/) { return all; }))
    return StepCause{Cause::double_count, Basis::recomputed, why::NormCountsCopies{}};
  // The ranks have the right norm, so it is their limit that differs.
  const double factor = norms.factors.empty() ? 0 : norms.factors.begin()->second;
  const auto has_it = [&](const auto& entry) {
    return std::abs(entry.second - factor) <= kClipEpsilon * factor;
  };
  if (!std::ranges::all_of(norms.factors, has_it) ||
      !ClipNumbers(context.matcher.candidate, context.step)
           .has_any({std::sqrt(norms.whole)}, kLargestTwinNoise))
    return std::nullopt;
  return StepCause{Cause::wrong_scale, Basis::recomputed,
                   why::Scaled{why::Scaled::What::clipped, factor / norms.factor}};
}

std::optional<StepCause> unseen_clip_cause(const DiagnosisContext& context, Culprit& culprit) {
  if (clips_before_reducing(context, culprit)) {
    culprit.fault = clip_fault(context);
    return StepCause{Cause::missing_reduction, Basis::recomputed, why::ClipsByOwnNorm{true}};
  }
  const bool all_are_wrong = std::ranges::all_of(
      context.ends, [](const EndComparison& end) { return end.is_zero || end.is_wrong(); });
  if (auto own =
          all_are_wrong ? local_clip_fault(context, culprit.end->result.limit) : std::nullopt) {
    culprit.fault = std::move(*own);
    return StepCause{Cause::missing_reduction, Basis::recomputed, why::ClipsByOwnNorm{}};
  }
  // Clipping would have taken a factor on the loss out again.
  StepFault& fault = culprit.fault;
  if (fault.place.kind != Place::Kind::loss || !fault.factor ||
      !was_clipped(context.matcher.reference, context.step) ||
      has_known_clip(context.matcher.candidate, context.step))
    return std::nullopt;
  fault.place = {Place::Kind::clip};
  return StepCause{Cause::wrong_scale, Basis::recomputed,
                   why::Scaled{why::Scaled::What::clipped, *fault.factor}};
}

}  // namespace shardiff
