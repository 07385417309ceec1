#pragma once

#include "shardiff/capture/graph.hpp"

// Whether a step's gradients were clipped.
namespace shardiff {

// The shadow run saw it, and ShardSummary::clip has the factor.
[[nodiscard]] bool has_known_clip(const StepGraph& graph, Index step);

// Or, in one process, a gradient is the sum of its terms times a factor that is no loss scale and
// no mean over micro-batches. So a fused kernel shows too, and a capture without twins.
[[nodiscard]] bool was_clipped(const StepGraph& graph, Index step);

}  // namespace shardiff
