#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/config/causes.hpp"
#include "shardiff/mesh/join.hpp"

namespace shardiff {

// Shards of the right tensor that are in the wrong places.
struct ShardMatch {
  int dim;                    // -1 for runs of the flattened tensor
  std::vector<Range> place;   // in the actual tensor
  std::vector<Range> source;  // in the expected one
  Cause cause;                // shard-order or duplicate-shard
  std::string evidence;
  Index sections = 1;  // pieces that each rank's shard is made of, as in a fused weight
};

using SameValues = std::function<bool(const Tensor& expected, const Tensor& actual)>;

// Tries the shards that the ranks hold, and then, since a gather hides them, even cuts of every
// dimension into a number of shards that divides `ranks`. Last come finer cuts, in
// which each rank holds several pieces.
[[nodiscard]] std::optional<ShardMatch> match_shards(const Tensor& expected, const Joined& actual,
                                                     Index ranks, const SameValues& same);

}  // namespace shardiff
