#pragma once

#include "../align/rows.hpp"
#include "../culprit.hpp"

// A layer's sigmas hold it to the formula that its class's name suggests. The graph knows where
// that formula was the wrong one to expect.
namespace shardiff {

[[nodiscard]] Place place_of_layer(const Judgement& layers, const std::string& layer);

// Takes out the faults of layers that the graph shows to be right. `ends` are those of the first
// step. Returns the layers that compute another formula.
Strings clear_right_layers(const Matcher& matcher, const std::vector<EndComparison>& ends,
                           Judgement& layers);

// Where the runs part for a reason that proves no fault, operands that differ prove none either.
void clear_operand_faults(Judgement& layers);

// The worst of those that are left, if there is one.
[[nodiscard]] std::optional<StepFault> fault_in_layers(const Judgement& layers);

}  // namespace shardiff
