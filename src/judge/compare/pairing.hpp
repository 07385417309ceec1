#pragma once

#include "shardiff/judge/compare.hpp"

namespace shardiff {

// The actual side's name for each expected one that it has. The user's rules come first, then equal
// names, and then what the tensors with equal contents show of how the names were changed.
[[nodiscard]] std::map<std::string, std::string> pair_names(const TensorFile& expected,
                                                            const TensorFile& actual,
                                                            const CompareOptions& options);

}  // namespace shardiff
