#pragma once

#include "../first_fault.hpp"
#include "scene.hpp"

// Tries the hypotheses on a fault that has been placed, the most particular first.
namespace shardiff {

// `ends` are the gradients or the outputs of the step.
void name_cause(const Scene& scene, const std::vector<EndComparison>& ends, Culprit& culprit);

// For gradients that were all right until they were clipped.
[[nodiscard]] StepFault clip_fault(const Scene& scene);

// For updates that are wrong although the gradients were right.
[[nodiscard]] StepFault update_fault(const Scene& scene, const std::vector<EndComparison>& updates);

// A setting that makes the two sides compute different functions, however small its effect is.
[[nodiscard]] std::optional<StepFault> fault_in_epsilons(const Scene& scene);
[[nodiscard]] std::optional<StepFault> fault_in_optimizers(
    const Scene& scene, const std::vector<EndComparison>& updates);

}  // namespace shardiff
