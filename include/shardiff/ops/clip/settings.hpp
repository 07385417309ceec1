#pragma once

#include "shardiff/ops/options.hpp"

namespace shardiff {

enum class ClipStyle : std::uint8_t { torch, megatron };
template <>
inline Strings spellings<ClipStyle>() {
  return {"torch", "megatron"};
}

template <>
inline Strings spellings<NormType>() {
  return {"1", "2", "inf"};
}

inline const Option<double> kMaxNorm{"max-norm", Topic::formula, 1,
                                     "The norm that gradients are clipped to", kMagnitudeLimits};
inline const Option<NormType> kNormType{"norm-type", Topic::formula, NormType::two,
                                        "The norm that clipping takes"};
inline const Option<ClipStyle> kClipStyle{"clip", Topic::kernels, ClipStyle::torch,
                                          "Whose clipping arithmetic"};

// All that clip_gradients reads.
[[nodiscard]] inline Options clipping_options() {
  return {&kMaxNorm, &kNormType, &kMainGrad, &kOrder, &kClipStyle};
}

}  // namespace shardiff
