#pragma once

#include "shardiff/judge/formula.hpp"

// The steps of a block that have no sums: GELU and the residual connection.
namespace shardiff {

class GeluFormula : public Formula {
 public:
  [[nodiscard]] std::string_view name() const override { return "gelu"; }
  [[nodiscard]] std::vector<Role> roles(const TensorMap& tensors) const override;
  [[nodiscard]] Strings result_names() const override { return {"output", "grad_input"}; }
  [[nodiscard]] Reference reference(const Problem& problem, const std::string& result,
                                    const Assumptions& assumptions) const override;
};

// output = input + branch.
class ResidualFormula : public Formula {
 public:
  [[nodiscard]] std::string_view name() const override { return "residual"; }
  [[nodiscard]] std::vector<Role> roles(const TensorMap& tensors) const override;
  [[nodiscard]] Strings result_names() const override { return {"output"}; }
  [[nodiscard]] Reference reference(const Problem& problem, const std::string& result,
                                    const Assumptions& assumptions) const override;
};

}  // namespace shardiff
