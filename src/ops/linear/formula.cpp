#include "shardiff/judge/formula.hpp"

#include "shardiff/judge/sum_reference.hpp"

namespace shardiff {
namespace {

std::vector<Role> linear_roles(const TensorMap& tensors) {
  using enum Role::Kind;
  auto roles =
      present_roles({{"input", activation, Phase::forward, "TI"},
                     {"weight", parameter, Phase::forward, "OI"},
                     {"bias", parameter, Phase::forward, "O"},
                     {"grad_output", activation, Phase::backward, "TO"},
                     {"output", result, Phase::forward, "TO", {"weight", "input", "bias?"}},
                     {"grad_input", result, Phase::backward, "TI", {"weight", "grad_output"}},
                     {"grad_weight", result, Phase::backward, "OI", {"grad_output", "input"}},
                     {"grad_bias", result, Phase::backward, "O", {"grad_output"}}},
                    tensors);
  require_matching_axes(roles, tensors);
  return roles;
}

Shape with_last(Shape shape, Index extent) {
  shape.back() = extent;
  return shape;
}

Reference linear_reference(const Problem& problem, const std::string& result,
                           const Assumptions& assumptions) {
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

}  // namespace

const Formula kLinearFormula{"linear", linear_roles, linear_reference};

}  // namespace shardiff
