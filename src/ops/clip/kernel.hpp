#pragma once

#include "shardiff/config/json.hpp"
#include "shardiff/judge/formula.hpp"
#include "shardiff/ops/clip/settings.hpp"
#include "shardiff/ops/execution.hpp"

namespace shardiff {

// Whether a rank adds a gradient that it holds to the norm.
using Counts = std::function<bool(Index rank, const std::string& gradient)>;

// Adds total_norm and clipped.NAME to ranks that hold grad.NAME. Each group along `axis` takes its
// own norm, and sums its members' parts of it in `wire`.
void clip_gradients(Execution& run, Ranks& ranks, const MeshAxis& axis, const Counts& counts,
                    DType wire = DType::fp32);

[[nodiscard]] FormulaPointer clip_formula(const Case& config);

// Settings that might give clipping the same bits on both sides.
[[nodiscard]] std::vector<Json> clip_remedies(const Case& config);

}  // namespace shardiff
