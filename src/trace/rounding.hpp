#pragma once

#include "outcome.hpp"
#include "standing.hpp"

namespace shardiff {

// For two runs whose twins agree. `ends` are the gradients or the outputs of the first step.
[[nodiscard]] RoundingAccount account_for_rounding(const Matcher& matcher,
                                                   const Standings& standings,
                                                   const std::vector<EndComparison>& ends);

}  // namespace shardiff
