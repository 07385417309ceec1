#pragma once

#include "shardiff/study/capture.hpp"

// The linear, norm and clipping layers of captures, as evidence for the judge.
namespace shardiff {

// `layouts` are the user's, which override the recorded ones.
[[nodiscard]] Evidence layers_alone(Capture capture, const Layouts& layouts);
[[nodiscard]] Evidence paired_layers(const Capture& full, const Capture& sharded,
                                     const Layouts& layouts);

}  // namespace shardiff
