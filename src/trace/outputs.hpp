#pragma once

#include "outcome.hpp"
#include "standing.hpp"

namespace shardiff {

// The end results of a step in which no parameter has a gradient. Adds to `missing` those with no
// counterpart.
[[nodiscard]] std::vector<EndComparison> compare_outputs(const Matcher& matcher,
                                                         const Standings& standings, Index step,
                                                         std::vector<Missing>& missing);

}  // namespace shardiff
