#pragma once

#include "shardiff/ops/options.hpp"

namespace shardiff {

enum class BiasMode : std::uint8_t { fused, separate, rank0, none };
template <>
inline Strings spellings<BiasMode>() {
  return {"fused", "separate", "rank0", "none"};
}

inline const Option<Index> kIn{"in", Topic::sizes, 512, "Input features of a linear layer",
                               kSizeLimits};
inline const Option<Index> kOut{"out", Topic::sizes, 256, "Output features of a linear layer",
                                kSizeLimits};
inline const Option<double> kWeightScale{
    "weight-scale", Topic::inputs, 1,
    "Multiplies linear weights and biases, but not a block's head", kMagnitudeLimits};
inline const Option<bool> kGatherOutput{"gather-output", Topic::sharding, false,
                                        "Gather a column-parallel layer's output"};
inline const Option<bool> kSequenceParallel{
    "sequence-parallel", Topic::sharding, false,
    "Split a linear layer's replicated activations by tokens"};
inline const Option<BiasMode> kBias{"bias", Topic::gemm, BiasMode::fused,
                                    "Where a linear layer adds its bias"};
inline const Option<bool> kFuseAccumulation{"fuse-accumulation", Topic::kernels, false,
                                            "The GEMM adds straight into the main gradient"};
inline const Option<bool> kOverlap{"overlap", Topic::kernels, false,
                                   "Reduce the input gradient during the weight-gradient GEMM"};

// All that LinearLayer and its parameters read.
[[nodiscard]] inline Options linear_layer_options() {
  return merged({{&kWeightScale, &kSequenceParallel, &kBias},
                 gemm_options(),
                 {&kInvariant, &kMicroBatches, &kMainGrad, &kFuseAccumulation},
                 sum_options(),
                 {&kOverlap}});
}

[[nodiscard]] inline bool is_row_parallel(const Case& config) {
  return config[kOp] == "row-linear";
}
[[nodiscard]] inline bool is_linear_layer(const Case& config) {
  return is_row_parallel(config) || config[kOp] == "column-linear";
}

}  // namespace shardiff
