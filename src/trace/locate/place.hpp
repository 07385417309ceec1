#pragma once

#include "../compare/status.hpp"
#include "../culprit.hpp"

// Says which ranks, tokens and columns of a value are wrong, by how much, and whose fault that is.
namespace shardiff {

// The module whose code made a value: its own for a result, and its caller for an operand.
[[nodiscard]] Place maker_of(const Matcher& matcher, const MatchStatuses& statuses, Index value);

// How far a sample of the missing rows is from the nearest ones that the ranks have.
[[nodiscard]] std::optional<double> size_of_fault(const Matcher& matcher, Index value,
                                                  const std::vector<Index>& rows,
                                                  std::size_t sample);

[[nodiscard]] StepFault place_of(const Matcher& matcher, const MatchStatuses& statuses,
                                 Index value);
[[nodiscard]] StepFault fault_at(const Matcher& matcher, const MatchStatuses& statuses,
                                 Index value);

}  // namespace shardiff
