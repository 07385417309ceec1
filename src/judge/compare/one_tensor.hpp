#pragma once

#include "shardiff/judge/compare.hpp"

namespace shardiff {

// Adds any cause to `causes`. `if_misplaced` says whether the actual tensor is another expected
// one.
[[nodiscard]] ComparedTensor compare_tensor(
    const std::string& name, const Tensor& expected, std::vector<Chunk> pieces, Index ranks,
    const CompareOptions& options, const std::function<std::optional<Finding>()>& if_misplaced,
    std::vector<Finding>& causes);

}  // namespace shardiff
