#pragma once

#include "shardiff/judge/formula.hpp"

namespace shardiff {

// output = input weight^T + bias, and its gradients. The weight is [out, in]. An operand NAME
// is first multiplied by NAME_scale, if there is one.
class LinearFormula : public Formula {
 public:
  [[nodiscard]] std::string_view name() const override { return "linear"; }
  [[nodiscard]] std::vector<Role> roles(const TensorMap& tensors) const override;
  [[nodiscard]] Strings result_names() const override {
    return {"output", "grad_input", "grad_weight", "grad_bias"};
  }
  [[nodiscard]] Reference reference(const Problem& problem, const std::string& result,
                                    const Assumptions& assumptions) const override;
  [[nodiscard]] const Hypotheses& hypotheses() const override;
  [[nodiscard]] bool is_autocast() const override { return true; }
};

}  // namespace shardiff
