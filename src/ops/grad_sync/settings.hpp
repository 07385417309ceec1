#pragma once

#include <algorithm>

#include "shardiff/ops/options.hpp"

namespace shardiff {

inline const Option<std::optional<Index>> kShardSize{
    "shard-size",
    Topic::sharding,
    {},
    "Ranks in a shard group of grad-sync (default: all)",
    kRankLimits};
inline const Option<std::optional<Index>> kNodeSize{
    "node-size",
    Topic::sharding,
    {},
    "Ranks in a node, for grad-sync's two-level gather",
    kRankLimits};
inline const Option<bool> kPreDivide{"pre-divide", Topic::sharding, true,
                                     "grad-sync divides by the group size before it sums"};
inline const Option<double> kLossScale{
    "loss-scale", Topic::formula, 1, "grad-sync communicates gradients times this", {1e-30, 1e30}};

inline Index shard_size_of(const Case& c) { return c[kShardSize].value_or(c[kRanks]); }

// A misplaced piece needs a gather with two levels, so that fault implies nodes of two ranks.
inline Index node_size_of(const Case& c) {
  const bool misordered = plants(c, Cause::shard_order);
  return std::min(c[kNodeSize].value_or(misordered ? 2 : c[kRanks]), shard_size_of(c));
}

inline Mesh sync_mesh(Index ranks, Index shard_size) {
  return Mesh({{"replica", ranks / shard_size}, {"shard", shard_size}});
}

inline bool is_hierarchical(const Case& c) { return shard_size_of(c) < c[kRanks]; }

}  // namespace shardiff
