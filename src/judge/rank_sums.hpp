#pragma once

#include "shardiff/judge/reference.hpp"

// The ranks' partial sums of some elements, and what adding them in a narrow type does.
namespace shardiff {

// A partial sum that is small beside the total is rounded away, or up to a whole step. If those of
// a rank have one sign, as for one token and weights of one sign, the errors do not cancel. This
// replays rings and a tree on a sample, and returns the most that they add to the slope.
[[nodiscard]] double slope_of_sums_across_ranks(const Reference& reference,
                                                const std::vector<Index>& rank_ends, DType dtype);

}  // namespace shardiff
