#pragma once

#include "outcome.hpp"
#include "standing.hpp"

// Says which ranks, tokens and columns of a value are wrong, by how much, and whose fault that is.
namespace shardiff {

[[nodiscard]] std::string tensor_name(const Steps& steps, const StepValue& value);

// The module whose code made a value: its own for a result, and its caller for an operand.
[[nodiscard]] std::string maker_of(const Matcher& matcher, const Standings& standings, Index value);

// How far a sample of the missing rows is from the nearest ones that the ranks have.
[[nodiscard]] std::optional<double> size_of_fault(const Matcher& matcher, Index value,
                                                  const std::vector<Index>& rows,
                                                  std::size_t sample);

[[nodiscard]] FaultPlace place_of(const Matcher& matcher, const Standings& standings, Index value);
[[nodiscard]] StepFault fault_at(const Matcher& matcher, const Standings& standings, Index value);

}  // namespace shardiff
