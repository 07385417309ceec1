#pragma once

#include "diagnose.hpp"
#include "shardiff/diff/gap.hpp"

namespace shardiff {

// Two captures answer whether sharding changed anything. So an error that both have, for one
// reason, is no fault, unless it is an overflow. `gap` lies between the two results, and rounding
// in them and in their operands explains a relative gap of `agreement`.
// If the error is shared, returns a factor between the sides that would still have been found.
[[nodiscard]] std::optional<double> power_despite_shared_error(const Diagnosis& first,
                                                               const Diagnosis& second,
                                                               const Gap& gap, double agreement);

}  // namespace shardiff
