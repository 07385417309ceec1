#pragma once

#include "shardiff/judge/judgement.hpp"
#include "shardiff/trace/step.hpp"

namespace shardiff {

// A layer may return a partial sum, or its part of each section of a fused weight, if the code
// after it knows. Whether the first fault is of that kind, and what follows shows that the code
// did.
[[nodiscard]] bool blames_harmless_layout(const Judgement& layers, const Steps& sharded);

}  // namespace shardiff
