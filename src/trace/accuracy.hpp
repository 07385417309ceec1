#pragma once

#include "outcome.hpp"
#include "standing.hpp"

// Twins that agree show the same function. This asks whether each side's real values follow them.
namespace shardiff {

// `ends` are those of one step. Adds a note for a loss of accuracy that correct code has too.
[[nodiscard]] std::optional<StepFault> find_inaccuracy(const Matcher& matcher,
                                                       const Standings& standings,
                                                       const std::vector<EndComparison>& ends,
                                                       Strings& notes);

}  // namespace shardiff
