#pragma once

#include "shardiff/judge/judgement.hpp"
#include "shardiff/study/capture.hpp"

namespace shardiff {

// A layer may return a partial sum, or its part of each section of a fused weight, if the code
// after it knows. True if such layers were blamed, and the later modules' inputs show that the
// model handled every one of them.
[[nodiscard]] bool blames_harmless_layout(const Judgement& layers, const Capture& sharded);

}  // namespace shardiff
