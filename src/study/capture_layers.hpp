#pragma once

#include "shardiff/capture/capture.hpp"
#include "shardiff/report/bodies.hpp"

// The linear, norm and clipping layers of captures, each held to its formula in sigmas.
namespace shardiff {

[[nodiscard]] Evidence layers_alone(Capture capture, const Layouts& layouts);
// How much of that was judged, and the least difference in it that was sure to be found.
[[nodiscard]] CoverageEntry layer_coverage(const Capture& capture, const Evidence& evidence,
                                           const Judgement& judgement);

// Each side's results against its own operands. If the ranks ran the reference's batch, which
// `are_alike` says, their shards are joined first. Otherwise each rank is scored by itself.
[[nodiscard]] Judgement score_layers(const Capture& full, const Capture& sharded, bool are_alike,
                                     const Layouts& layouts, const JudgeOptions& options);

}  // namespace shardiff
