#pragma once

#include "../culprit.hpp"
#include "status.hpp"

namespace shardiff {

// For two runs whose twins agree. `ends` are the gradients or the outputs of the first step.
[[nodiscard]] RoundingAccount account_for_rounding(const Matcher& matcher,
                                                   const MatchStatuses& statuses,
                                                   const std::vector<EndComparison>& ends);

}  // namespace shardiff
