#include "shardiff/ops/linear/formula.hpp"

#include "shardiff/judge/sum_reference.hpp"

namespace shardiff {
namespace {

Shape with_last(Shape shape, Index extent) {
  shape.back() = extent;
  return shape;
}

}  // namespace

std::vector<Role> LinearFormula::roles(const TensorMap& tensors) const {
  using enum Role::Kind;
  auto roles = present_roles(
      {{"input", activation, Phase::forward, {kTokenAxis, "in"}},
       {"weight", parameter, Phase::forward, {"out", "in"}},
       {"bias", parameter, Phase::forward, {"out"}, {}, Role::Use::addend},
       {"grad_output", activation, Phase::backward, {kTokenAxis, "out"}},
       {"output", result, Phase::forward, {kTokenAxis, "out"}, {"weight", "input", "bias?"}},
       {"grad_input", result, Phase::backward, {kTokenAxis, "in"}, {"weight", "grad_output"}},
       {"grad_weight", result, Phase::backward, {"out", "in"}, {"grad_output", "input"}},
       {"grad_bias", result, Phase::backward, {"out"}, {"grad_output"}}},
      tensors);
  for (Role& role : roles) role.accumulated = role.is_result() && !role.has_tokens();
  require_matching_axes(roles, tensors);
  return roles;
}

Reference LinearFormula::reference(const Problem& problem, const std::string& result,
                                   const Assumptions& assumptions) const {
  const auto operand = [&](const char* name) { return problem.operands.at(name); };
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

}  // namespace shardiff
