#include "shardiff/ops/linear/formula.hpp"

#include <algorithm>

#include "scales.hpp"
#include "shardiff/judge/sum_reference.hpp"

namespace shardiff {
namespace {

Shape with_last(Shape shape, Index extent) {
  shape.back() = extent;
  return shape;
}

Reference linear_reference(const Problem& problem, const std::string& result,
                           const Assumptions& assumptions) {
  const auto operand = [&](const char* name) { return dequantised(problem, name); };
  if (result == "output") {
    return product_reference({operand("input")}, {operand("weight"), true}, problem.find("bias"),
                             with_last(operand("input").shape(), operand("weight").rows()),
                             assumptions);
  }
  const Tensor dy = operand("grad_output");
  if (result == "grad_input") {
    return product_reference({dy}, {operand("weight")}, {},
                             with_last(dy.shape(), operand("weight").cols()), assumptions);
  }
  if (result == "grad_weight")
    return product_reference({dy, true}, {operand("input")}, {},
                             {dy.cols(), operand("input").cols()}, assumptions);
  return column_sum_reference(dy, assumptions);
}

}  // namespace

std::vector<Role> LinearFormula::roles(const TensorMap& tensors) const {
  using enum Role::Kind;
  using enum Role::Use;
  auto roles = present_roles(
      {{"input", activation, Phase::forward, {kTokenAxis, "in"}},
       {"input_scale", activation, Phase::forward, {kTokenAxis, "in"}, {}, scale},
       {"weight", parameter, Phase::forward, {"out", "in"}},
       {"weight_scale", parameter, Phase::forward, {"out", "in"}, {}, scale},
       {"bias", parameter, Phase::forward, {"out"}, {}, addend},
       {"grad_output", activation, Phase::backward, {kTokenAxis, "out"}},
       {"grad_output_scale", activation, Phase::backward, {kTokenAxis, "out"}, {}, scale},
       {"output",
        result,
        Phase::forward,
        {kTokenAxis, "out"},
        {"weight", "input", "bias?", "weight_scale?", "input_scale?"}},
       {"grad_input",
        result,
        Phase::backward,
        {kTokenAxis, "in"},
        {"weight", "grad_output", "weight_scale?", "grad_output_scale?"}},
       {"grad_weight",
        result,
        Phase::backward,
        {"out", "in"},
        {"grad_output", "input", "grad_output_scale?", "input_scale?"}},
       {"grad_bias", result, Phase::backward, {"out"}, {"grad_output", "grad_output_scale?"}}},
      tensors);
  for (Role& role : roles) role.accumulated = role.is_result() && !role.has_tokens();
  require_matching_axes(roles, tensors);
  return roles;
}

Reference LinearFormula::reference(const Problem& problem, const std::string& result,
                                   const Assumptions& assumptions) const {
  const auto is_scale = [](const auto& entry) { return entry.first.ends_with("_scale"); };
  if (std::ranges::none_of(problem.operands, is_scale))
    return linear_reference(problem, result, assumptions);
  // No worst case is known for fp8 tensor cores.
  Assumptions unbounded = assumptions;
  unbounded.bound = false;
  Reference reference = linear_reference(problem, result, unbounded);
  reference.integral = false;
  // Two scales are multiplied first. That rounding is a factor on the result, if it is no finer
  // than the result's own.
  for (const auto& entry : problem.operands) {
    if (is_scale(entry) &&
        coarser(entry.second.dtype(), assumptions.compute) == entry.second.dtype())
      reference.shared_roundings =
          unit_roundoff(entry.second.dtype()) / unit_roundoff(assumptions.compute);
  }
  return reference;
}

}  // namespace shardiff
