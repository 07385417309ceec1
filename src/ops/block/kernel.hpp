#pragma once

#include "../norm/layer.hpp"

namespace shardiff {

inline const Option<Index> kFfn{"ffn", Topic::sizes, 1024, "Inner width of a block", kSizeLimits};
inline const Option<Index> kVocab{"vocab", Topic::sizes, 1024, "Outputs of a block's head",
                                  kSizeLimits};
inline const Option<NormKind> kBlockNorm{"block-norm", Topic::sharding, NormKind::layernorm,
                                         "The norm in a block"};
inline const Option<bool> kPostNorm{"post-norm", Topic::sharding, false,
                                    "A block's norm follows the residual, as in BERT"};

[[nodiscard]] Ranks execute_block(Execution& run, const TensorMap& operands);

}  // namespace shardiff
