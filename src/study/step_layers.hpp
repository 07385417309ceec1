#pragma once

#include "shardiff/study/capture.hpp"
#include "shardiff/trace/step_judgement.hpp"

namespace shardiff {

// Judges the captures' linear, norm and clipping layers in sigmas, and gives that judgement the
// verdict, causes and place of the whole step. Where a layer says more about a fault than `step`
// does, `step` loses its own place.
[[nodiscard]] Judgement judge_with_layers(StepJudgement& step, Capture& full, Capture& sharded,
                                          const Layouts& layouts, JudgeOptions options);

}  // namespace shardiff
