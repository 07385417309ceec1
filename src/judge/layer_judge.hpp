#pragma once

#include "shardiff/judge/judgement.hpp"

namespace shardiff {

// Judges one layer, and adds its tensors, causes and notes. False if an optional layer is absent,
// or if `skips_misfits` is set and its tensors do not fit together.
bool judge_layer(const Evidence& evidence, const Layer& layer, const JudgeOptions& options,
                 bool with_maps, Judgement& judgement);

}  // namespace shardiff
