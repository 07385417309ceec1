#pragma once

#include "shardiff/diagnose/judgement.hpp"

namespace shardiff {

// Judges one stage, and adds its tensors, causes and notes. False if the files lack the stage.
bool judge_stage(const Evidence& evidence, const Stage& stage, const JudgeOptions& options,
                 bool with_maps, Judgement& judgement);

}  // namespace shardiff
