#pragma once

#include "shardiff/capture/capture.hpp"

namespace shardiff {

using LayerList = std::vector<Layer> Capture::*;

// Judges each rank's layers on that rank's own operands, so that no layout need be known. Results
// that a collective may have added up are left out. The sides are not compared with each other.
[[nodiscard]] Judgement judge_layers_locally(const Capture& full, const Capture& sharded,
                                             const JudgeOptions& options, LayerList list);

}  // namespace shardiff
