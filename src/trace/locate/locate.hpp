#pragma once

#include "../context.hpp"

// From a wrong end result to a tensor, a module, an operator and a line, by the file that has it.
namespace shardiff {

// first_fault.cpp: follows one step's wrong gradients or outputs back to the first wrong value.
[[nodiscard]] Culprit find_first_fault(const MatchStatuses& statuses, const Ends& ends, Index step);

// place.cpp: the module whose code made a value: its own for a result, its caller for an operand.
[[nodiscard]] Place maker_of(const MatchStatuses& statuses, Index value);
[[nodiscard]] StepFault place_of(const MatchStatuses& statuses, Index value);
// With the ranks, tokens and columns that are wrong, and by how much.
[[nodiscard]] StepFault fault_at(const MatchStatuses& statuses, Index value);
// How far a sample of the missing rows is from the nearest ones that the ranks have.
[[nodiscard]] std::optional<double> size_of_fault(const Matcher& matcher, Index value,
                                                  const std::vector<Index>& rows,
                                                  std::size_t sample);

// source.cpp: sets the wrong operator, and moves the place to its module if that is narrower.
void locate_operator(const DiagnosisContext& context, Culprit& culprit);
// Once the cause is known, which may have moved the place.
void add_source(const DiagnosisContext& context, Culprit& culprit);

// parting.cpp.
[[nodiscard]] std::optional<FaultSource> first_parting(const StepGraph& reference,
                                                       const StepGraph& candidate);

}  // namespace shardiff
