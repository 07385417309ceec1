#pragma once

#include "../culprit.hpp"
#include "status.hpp"

// Twins that agree show the same function. This asks whether each side's real values follow them.
namespace shardiff {

// `ends` are those of one step. Adds a remark for a loss of accuracy that correct code has too.
[[nodiscard]] std::optional<Culprit> find_inaccuracy(const Matcher& matcher,
                                                     const MatchStatuses& statuses,
                                                     const std::vector<EndComparison>& ends,
                                                     std::vector<remark::Any>& remarks);

}  // namespace shardiff
