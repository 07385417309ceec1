#pragma once

#include "shardiff/judge/judgement.hpp"
#include "shardiff/study/capture.hpp"

namespace shardiff {

// A layer may return a partial sum, or its part of each section of a fused weight, if the code
// after it knows. Whether there are such faults, and what follows each shows that the code did.
[[nodiscard]] bool blames_harmless_layout(const Judgement& layers, const Capture& sharded);

}  // namespace shardiff
