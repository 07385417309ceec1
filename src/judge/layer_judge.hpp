#pragma once

#include "shardiff/judge/judgement.hpp"

namespace shardiff {

// Judges one layer, and adds its tensors, causes and notes. False if the files lack the layer.
bool judge_layer(const Evidence& evidence, const Layer& layer, const JudgeOptions& options,
                 bool with_maps, Judgement& judgement);

}  // namespace shardiff
