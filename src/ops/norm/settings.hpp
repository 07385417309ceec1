#pragma once

#include "shardiff/ops/options.hpp"

namespace shardiff {

template <>
inline Strings spellings<NormStyle>() {
  return {"torch", "apex", "llama"};
}

enum class NormSplit : std::uint8_t { tokens, hidden };
template <>
inline Strings spellings<NormSplit>() {
  return {"tokens", "hidden"};
}

enum class NormKind : std::uint8_t { layernorm, rmsnorm };
template <>
inline Strings spellings<NormKind>() {
  return {"layernorm", "rmsnorm"};
}

inline const Option<Index> kHidden{"hidden", Topic::sizes, 512, "Width of a norm or a block",
                                   kSizeLimits};
inline const Option<bool> kUnitGain{"unit-gain", Topic::inputs, false,
                                    "Norm gains are 1 and their biases 0, as in a new model"};
inline const Option<NormSplit> kNormSplit{"split", Topic::sharding, NormSplit::tokens,
                                          "How a norm is sharded"};
inline const Option<double> kEps{"eps", Topic::formula, 1e-5, "A norm's epsilon", kMagnitudeLimits};
inline const Option<NormStyle> kNormStyle{"norm", Topic::kernels, NormStyle::torch,
                                          "Whose norm arithmetic"};

// All that NormLayer and its parameters read.
[[nodiscard]] inline Options norm_layer_options() {
  return merged({{&kHidden, &kUnitGain, &kEps, &kMainGrad}, sum_options(), {&kNormStyle}});
}

}  // namespace shardiff
