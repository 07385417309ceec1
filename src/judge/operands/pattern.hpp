#pragma once

#include "shardiff/judge/judgement.hpp"

namespace shardiff {

// Rounding scatters. This finds a factor or a shift between two operands that it cannot make: over
// the whole tensor, one shard, one row or one column. It ignores any below `smallest`, as a share
// of the values.
[[nodiscard]] std::optional<Finding> systematic_difference(const Tensor& expected,
                                                           const Tensor& actual,
                                                           const Shards& shards,
                                                           double smallest = 0);

}  // namespace shardiff
