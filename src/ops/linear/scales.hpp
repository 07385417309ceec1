#pragma once

#include "shardiff/judge/hypotheses.hpp"

// Quantised operands: the value of an element is what is stored, times a scale.
namespace shardiff {

// Gives each input_scale, weight_scale and grad_output_scale the shape of its operand, so that it
// is sharded, joined and sliced as that is. It may hold one number, one for each row, or one for
// each block. Nothing is copied.
void expand_scales(Evidence& evidence);

// An operand times its expanded scale, exactly. Without a scale, the operand itself.
[[nodiscard]] Tensor dequantised(const Problem& problem, const std::string& name);

// The product of the named operands' largest scales.
[[nodiscard]] double largest_scale(const Problem& problem, const Strings& names);

// Why a quantised operand, or its scale, differs though the values that they stand for agree.
[[nodiscard]] std::optional<Finding> quantised_otherwise(const Side& unsharded, const Side& sharded,
                                                         const Role& operand);

}  // namespace shardiff
