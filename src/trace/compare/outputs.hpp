#pragma once

#include "../culprit.hpp"
#include "status.hpp"

namespace shardiff {

// The end results of a step in which no parameter has a gradient. Adds to `gaps` those with no
// counterpart.
[[nodiscard]] std::vector<EndComparison> compare_outputs(const Matcher& matcher,
                                                         const MatchStatuses& statuses, Index step,
                                                         std::vector<gap::Any>& gaps);

}  // namespace shardiff
