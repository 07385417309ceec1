#pragma once

#include "settings.hpp"
#include "shardiff/ops/execution.hpp"

namespace shardiff {

// With more than one shard group, the same is also done with all ranks in one, under this prefix.
inline constexpr const char* kFlatPrefix = "flat.";

[[nodiscard]] Ranks execute_grad_sync(Execution& run, const TensorMap& operands);

}  // namespace shardiff
