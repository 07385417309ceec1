#pragma once

#include "../compare/status.hpp"
#include "../culprit.hpp"

// Follows wrong end results back through what fed them, to the first value that is wrong.
namespace shardiff {

// `ends` are the gradients or the outputs of one step, and at least one has a fault.
[[nodiscard]] Culprit find_first_fault(const Matcher& matcher, const MatchStatuses& statuses,
                                       const std::vector<EndComparison>& ends, Index step);

// The values that any of `sources` came from, those included. `passes` says which to go beyond.
[[nodiscard]] std::set<Index> ancestors_of(const StepGraph& graph, std::vector<Index> sources,
                                           const std::function<bool(Index)>& passes);

}  // namespace shardiff
