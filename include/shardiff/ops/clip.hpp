#pragma once

#include <set>

#include "shardiff/ops/operator.hpp"

namespace shardiff {

// Whether a rank adds a gradient that it holds to the norm.
using Counts = std::function<bool(Index rank, const std::string& gradient)>;

// Adds total_norm and clipped.NAME to ranks that hold grad.NAME. Each team takes its own norm.
void clip_gradients(Execution& run, Ranks& ranks, Teams teams, const Counts& counts);

// --parameters, or a small model with --elements in all.
[[nodiscard]] std::vector<Parameter> model_parameters(const Case& config);
[[nodiscard]] double parameter_elements(const Case& config);

}  // namespace shardiff
