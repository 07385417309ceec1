#pragma once

#include "../context.hpp"
#include "shardiff/trace/limits.hpp"

// The hypotheses about a fault that has been placed. table.cpp says in which order they are tried.
// One that fits may also correct the place, or add to it.
namespace shardiff {

using StepHypothesis = std::optional<StepCause>(const DiagnosisContext&, Culprit&);

// Gives the fault its cause, if one fits.
void name_cause(const DiagnosisContext& context, Culprit& culprit);

// starts.cpp
StepHypothesis start_cause;

// patterns.cpp: what the comparison itself has shown, and what a layer's formula shows.
StepHypothesis unreduced_cause, absent_cause, mismatch_cause, factor_cause, part_cause,
    operator_factor_cause, inaccuracy_cause, formula_cause;

// attention.cpp: wrong-mask, head-mapping, wrong-positions, wrong-scale and shard-order.
StepHypothesis attention_cause;
// positions.cpp: an embedding of positions was given other integers.
StepHypothesis positions_cause;
// settings.cpp: a module is set to other numbers, or its rows show another epsilon.
StepHypothesis set_epsilon_cause, fitted_epsilon_cause, setting_cause;
// rows.cpp: rows that are lost, zero or reordered, and sums of the wrong rows.
StepHypothesis rows_cause;
// loss.cpp: the gradient that leaves the loss has other weights, or is for other targets.
StepHypothesis token_weights_cause, targets_cause;
// statistics.cpp: a rank couples only its own samples, or one term of the loss has another weight.
StepHypothesis batch_norm_cause, local_pairs_cause, local_sum_cause, loss_term_cause;
// order.cpp: a parameter inside the module has the right values in other places.
StepHypothesis order_cause, fused_order_cause;
// terms.cpp: a gradient is the sum of the right terms, with the wrong weights.
StepHypothesis terms_cause;
// clipping.cpp: a clip by another norm, one before the reduction, and one that was not recognised.
StepHypothesis clip_norm_cause, early_clip_cause, unseen_clip_cause;
// optimizer.cpp: a setting or a state of the optimizer, or else how the update differs.
StepHypothesis optimizer_cause, update_cause;

// A suspicion that the sums cannot test, and so no cause.
[[nodiscard]] std::optional<seen::MayBeFused> fused_weight_hint(const DiagnosisContext& context,
                                                                const std::string& module);

// For gradients that were all right until they were clipped.
[[nodiscard]] StepFault clip_fault(const DiagnosisContext& context);
// For gradients that are all right, since their norm is under the limit, though it is the wrong
// one.
[[nodiscard]] std::optional<StepFault> fault_in_idle_clip(const DiagnosisContext& context,
                                                          std::vector<remark::Any>& remarks);

// A setting that makes the two sides compute different functions, however small its effect is.
[[nodiscard]] std::optional<StepFault> fault_in_epsilons(const DiagnosisContext& context);
[[nodiscard]] std::optional<StepFault> fault_in_optimizers(const DiagnosisContext& context);

// The weights with which the terms add up to the result, within `tolerance`. Nothing if none do,
// if one term is a mix of the others, or if the vectors are so short that some always would.
[[nodiscard]] std::optional<std::vector<double>> exact_weights(
    const std::vector<std::vector<double>>& terms, std::span<const double> result,
    double tolerance);

}  // namespace shardiff
