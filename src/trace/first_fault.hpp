#pragma once

#include "outcome.hpp"
#include "standing.hpp"

// Follows wrong end results back through what fed them, to the first value that is wrong.
namespace shardiff {

struct Culprit {
  StepFault fault;
  std::optional<Missing> doubt{};      // why it proves no fault after all
  std::optional<Index> call{};         // the reference's, if it is a forward pass that goes wrong
  std::optional<Index> value{};        // the reference's first wrong one
  const EndComparison* end = nullptr;  // or, with no such value, the first wrong end result
  std::optional<Index> partial_sum{};  // a value that was used as if it were the whole
};

// `ends` are the gradients or the outputs of one step, and at least one has a fault.
[[nodiscard]] Culprit find_first_fault(const Matcher& matcher, const Standings& standings,
                                       const std::vector<EndComparison>& ends, Index step);

// The values that any of `sources` came from, those included. `passes` says which to go beyond.
[[nodiscard]] std::set<Index> ancestors_of(const Steps& steps, std::vector<Index> sources,
                                           const std::function<bool(Index)>& passes);

}  // namespace shardiff
