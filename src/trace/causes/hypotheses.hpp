#pragma once

#include "scene.hpp"

// Each function tests one family of hypotheses. `value` is the reference's first wrong value.
namespace shardiff {

// attention.cpp: wrong-mask, head-mapping, wrong-positions, wrong-scale and shard-order.
[[nodiscard]] std::optional<Finding> attention_cause(const Scene& scene, Index value,
                                                     const std::string& module);

// positions.cpp: an embedding of positions was given other integers.
[[nodiscard]] std::optional<Finding> positions_cause(const Scene& scene, Index value);
[[nodiscard]] std::string offset_text(Index offset);

// settings.cpp: a module is set to other numbers, or normalises with another epsilon.
[[nodiscard]] std::optional<StepFault> settings_fault(const Scene& scene,
                                                      const std::string& module);
[[nodiscard]] inline bool is_epsilon(const std::string& setting) {
  return setting.ends_with("eps") || setting.ends_with("epsilon");
}
[[nodiscard]] std::optional<Finding> epsilon_cause(const Scene& scene, Index value);

// rows.cpp: rows that are lost, zero or reordered, and sums of the wrong rows.
[[nodiscard]] std::optional<Finding> rows_cause(const Scene& scene, Index value);

// loss.cpp: the gradient that leaves the loss has other weights, or is for other targets.
[[nodiscard]] std::optional<StepFault> token_weights_fault(const Scene& scene);
[[nodiscard]] std::optional<Finding> targets_cause(const Scene& scene, Index value);

// order.cpp: a parameter inside the module has the right values in other places.
[[nodiscard]] std::optional<Finding> order_cause(const Scene& scene, const std::string& module);
// A suspicion that the sums cannot test, and so no cause. Empty if there is none.
[[nodiscard]] std::string fused_weight_hint(const Scene& scene, const std::string& module);

// terms.cpp: a gradient is the sum of the right terms, with the wrong weights.
[[nodiscard]] std::optional<Finding> terms_cause(const Scene& scene, const EndResult& gradient);

// clipping.cpp: for a clip that the capture did not recognise.
[[nodiscard]] std::optional<StepFault> local_clip_fault(const Scene& scene, double noise);

// optimizer.cpp: a setting or a state of the optimizer that has the parameter.
struct OptimizerDifference {
  Finding finding;
  std::vector<Index> ranks{};
  bool changes_update = false;  // whatever the gradients are
};
[[nodiscard]] std::optional<OptimizerDifference> optimizer_difference(const Scene& scene,
                                                                      const std::string& parameter);

}  // namespace shardiff
