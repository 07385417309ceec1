// Why a parameter or a buffer starts from other values.
#include "../compare/compare.hpp"
#include "hypotheses.hpp"

namespace shardiff {
namespace {

std::optional<StepCause> rounded_start(const SharedParameter& parameter, StepFault& fault) {
  const std::array pieces{parameter.reference.held.front().piece,
                          parameter.candidate.held.front().piece};
  const std::size_t narrower = unit_of(pieces[1]->holds) > unit_of(pieces[0]->holds) ? 1 : 0;
  const double unit = unit_of(pieces[narrower]->holds);
  const EndSums& a = parameter.reference.sums;
  const EndSums& b = parameter.candidate.sums;
  // Rounding to bf16 keeps every key.
  const double moved = unit == unit_roundoff(DType::bf16) ? 4 * unit : kKeysMovedByRounding;
  if (unit == unit_of(pieces[1 - narrower]->holds) ||
      std::abs(a.totals.magnitudes - b.totals.magnitudes) > unit * a.totals.magnitudes ||
      distance(a.by_key, b.by_key) > moved * parameter.reference.size())
    return std::nullopt;
  fault.side = narrower;
  return StepCause{Cause::low_precision_operands, Basis::recomputed,
                   why::RoundedStart{pieces[narrower]->holds, parameter.is_buffer}};
}

}  // namespace

std::optional<StepCause> start_cause(const DiagnosisContext& context, Culprit& culprit) {
  const SharedParameter& parameter = context.parameter(culprit.fault.tensor);
  const Whole& held = parameter.candidate;
  std::vector<Index> right;
  for (const auto& each : held.held) {
    if (same_start(parameter.reference.sums, each.sums)) right.push_back(each.piece->rank);
  }
  if (!right.empty())
    return StepCause{Cause::replicas_disagree, Basis::recomputed, why::OnlySomeStartRight{right}};
  if (has_unequal_replicas(parameter))
    return StepCause{Cause::replicas_disagree, Basis::recomputed, why::UnequalStarts{}};
  if (held.count < parameter.reference.count - 0.5)
    return StepCause{Cause::duplicate_shard, Basis::recomputed, why::DuplicateShard{}};
  if (auto cause = rounded_start(parameter, culprit.fault)) return cause;
  for (const auto& [name, pieces] : context.pieces[kReference].starts()) {
    if (!is_constant(held.sums) && same_start(pieces.front()->sums, held.sums))
      return StepCause{Cause::aliased_weight, Basis::recomputed, why::AliasedWeight{name}};
  }
  return StepCause{Cause::inputs_differ, Basis::recomputed, why::OtherStart{}};
}

}  // namespace shardiff
