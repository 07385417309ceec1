#include "formula.hpp"

#include "shardiff/judge/sum_reference.hpp"

namespace shardiff {

Index AllReduceFormula::divisor(const Problem& problem) const {
  return takes_mean ? given_divisor.value_or(problem.operands.at("input").extent(0)) : 1;
}

std::vector<Role> AllReduceFormula::roles(const TensorMap& tensors) const {
  return present_roles({{"input", Role::Kind::activation, Phase::forward, {"ranks"}},
                        {"output", Role::Kind::result, Phase::forward, {}, {"input"}}},
                       tensors);
}

// The noise is that of any sum, with one rounding to the result's dtype for each rank.
Reference AllReduceFormula::reference(const Problem& problem, const std::string& /*result*/,
                                      const Assumptions& assumptions) const {
  const Tensor& input = problem.operands.at("input");
  if (takes_mean || !weights.empty())
    return stacked_sum_reference(input, divisor(problem), weights, assumptions);
  return column_sum_reference(input.reshaped({input.extent(0), stride_of(input.shape(), 0)}),
                              assumptions);
}

}  // namespace shardiff
