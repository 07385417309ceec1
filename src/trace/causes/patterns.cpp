// Causes that follow from how a tensor differs, with no test of their own.
#include "../compare/compare.hpp"
#include "hypotheses.hpp"

namespace shardiff {
namespace {

StepCause scaled(why::Scaled::What what, double factor, std::string name = "") {
  return {Cause::wrong_scale, Basis::recomputed, why::Scaled{what, factor, std::move(name)}};
}

// One rank from each set of those that agree: a named group if there is one.
std::vector<Index> unreduced_ranks(const DiagnosisContext& context, const EndResult& gradient) {
  const StepGraph& graph = context.matcher.candidate;
  const auto pair = context.gradients(context.parameter(gradient.name));
  const auto classes = equal_classes(pair[1], 2 * gradient.limit * pair[0].size());
  std::map<Index, std::size_t> class_of;  // by global rank
  std::vector<Index> firsts;
  for (const auto& equal : classes) {
    if (equal.front()->replica_class != classes.front().front()->replica_class) continue;
    for (const auto* each : equal) class_of[graph.global_ranks[each->piece->rank]] = firsts.size();
    firsts.push_back(graph.global_ranks[equal.front()->piece->rank]);
  }
  for (const auto& [ranks, names] : graph.axes) {
    std::set<std::size_t> met;
    for (const Index rank : ranks) {
      if (class_of.contains(rank)) met.insert(class_of[rank]);
    }
    if (met.size() == firsts.size() && ranks.size() == firsts.size()) return ranks;
  }
  return firsts;
}

}  // namespace

std::optional<StepCause> unreduced_cause(const DiagnosisContext& context, Culprit& culprit) {
  const StepGraph& graph = context.matcher.candidate;
  const Mismatch* mismatch = culprit.mismatch();
  why::Unreduced found{culprit.used_for};
  if (culprit.partial_sum) {
    for (const Index value : context.matcher.match_of(*culprit.partial_sum).summands)
      found.ranks.push_back(graph.global_ranks[graph.values[value].rank]);
  } else if (mismatch != nullptr && mismatch->partial_terms > 0) {
    found.is_mean = mismatch->partial_terms == 1;
    found.ranks = unreduced_ranks(context, culprit.end->result);
  } else {
    return std::nullopt;
  }
  if (const auto axis = graph.axes.find(found.ranks); axis != graph.axes.end())
    found.axes = {axis->second.begin(), axis->second.end()};
  return StepCause{Cause::missing_reduction, Basis::recomputed, std::move(found)};
}

std::optional<StepCause> absent_cause(const DiagnosisContext& context, Culprit& culprit) {
  const Mismatch* mismatch = culprit.mismatch();
  const bool is_absent = culprit.value ? context.statuses.of(*culprit.value) == MatchStatus::absent
                                       : mismatch != nullptr && mismatch->is_absent;
  if (!is_absent) return std::nullopt;
  return StepCause{Cause::inputs_differ, Basis::recomputed, why::NoGradient{!culprit.value}};
}

std::optional<StepCause> mismatch_cause(const DiagnosisContext& /*context*/, Culprit& culprit) {
  using enum why::Reordered::What;
  const Mismatch* mismatch = culprit.mismatch();
  if (mismatch == nullptr) return std::nullopt;
  if (mismatch->is_non_finite)
    return StepCause{Cause::inputs_differ, Basis::recomputed, why::NonFinite{}};
  if (mismatch->replicas_differ)
    return StepCause{Cause::replicas_disagree, Basis::recomputed, why::ReplicasDrifted{}};
  if (!mismatch->is_reordered) return std::nullopt;
  return StepCause{Cause::shard_order, Basis::recomputed,
                   why::Reordered{culprit.value ? rows : values}};
}

std::optional<StepCause> factor_cause(const DiagnosisContext& /*context*/, Culprit& culprit) {
  using enum why::Scaled::What;
  const auto factor = culprit.fault.factor;
  const bool is_hidden = culprit.mismatch() != nullptr && culprit.mismatch()->is_hidden_by_clip;
  return factor ? std::optional(scaled(is_hidden ? unclipped : whole, *factor)) : std::nullopt;
}

std::optional<StepCause> part_cause(const DiagnosisContext& /*context*/, Culprit& culprit) {
  if (!culprit.part_factor) return std::nullopt;
  if (std::abs(*culprit.part_factor) <= kSameWeight)
    return StepCause{Cause::dropped_terms, Basis::recomputed, why::ZeroPart{}};
  culprit.fault.factor = culprit.part_factor;
  return scaled(why::Scaled::What::part, *culprit.part_factor);
}

std::optional<StepCause> operator_factor_cause(const DiagnosisContext& context, Culprit& culprit) {
  const auto& found = culprit.wrong_operator;
  if (!found || !found->factor || !culprit.value ||
      context.matcher.match_of(*culprit.value).limit > kCoarseNoise)
    return std::nullopt;
  const StepGraph& graph = context.matcher.candidate;
  return scaled(why::Scaled::What::result, *found->factor,
                graph.operators[graph.nodes[found->node].name]);
}

std::optional<StepCause> inaccuracy_cause(const DiagnosisContext& /*context*/, Culprit& culprit) {
  if (!culprit.inaccuracy) return std::nullopt;
  const Inaccuracy& found = *culprit.inaccuracy;
  if (found.kind == Inaccuracy::Kind::overflow)
    return StepCause{Cause::out_of_range, Basis::recomputed, why::Overflowed{}};
  if (found.kind == Inaccuracy::Kind::update) {
    const std::size_t side = culprit.fault.side;
    return StepCause{Cause::low_precision_accumulation, Basis::recomputed,
                     why::LostUpdate{{culprit.end->dtypes[side], culprit.end->dtypes[1 - side]},
                                     culprit.end->lost_of_update[side]}};
  }
  if (found.kind == Inaccuracy::Kind::kernel) {
    const auto factor = culprit.fault.factor;
    return factor ? std::optional(scaled(why::Scaled::What::real, *factor)) : std::nullopt;
  }
  if (found.error.dtype.empty())
    return StepCause{Cause::low_precision_accumulation, Basis::allowed, found.error};
  return StepCause{found.is_sent ? Cause::low_precision_reduction : Cause::low_precision_operands,
                   Basis::recomputed, found.error};
}

// Narrow arithmetic explains no twins that differ, and a wrong formula no error beside right ones.
std::optional<StepCause> formula_cause(const DiagnosisContext& context, Culprit& culprit) {
  Place& place = culprit.fault.place;
  for (const Finding& finding : context.layers.causes) {
    const Verdict verdict = verdict_of(finding.cause);
    const Place own = place_of_layer(context.layers, finding.layer);
    // Without twins, a layer's fault may rise above the noise only in the module around it.
    const bool is_there = own == place || (!context.matcher.has_twins() && own.kind == place.kind &&
                                           is_inside(own.module, place.module));
    const bool can_explain =
        !context.matcher.has_twins() ||
        (culprit.inaccuracy && culprit.inaccuracy->kind == Inaccuracy::Kind::precision
             ? verdict == Verdict::precision_loss
             : !culprit.inaccuracy && verdict == Verdict::defect);
    if (!finding.is_fault() || !is_there || !can_explain) continue;
    place = own;
    return StepCause{finding.cause, finding.rests_on(), finding};
  }
  return std::nullopt;
}

}  // namespace shardiff
