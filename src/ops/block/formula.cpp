// The steps of a block that have no sums: GELU and the residual connection.
#include "shardiff/judge/formula.hpp"

#include "gelu.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

std::vector<Role> elementwise_roles(const TensorMap& tensors, const Strings& output_needs,
                                    const Strings& gradient_needs) {
  using enum Role::Kind;
  auto roles = present_roles({{"input", activation, Phase::forward, "TH"},
                              {"branch", activation, Phase::forward, "TH"},
                              {"grad_output", activation, Phase::backward, "TH"},
                              {"output", result, Phase::forward, "TH", output_needs},
                              {"grad_input", result, Phase::backward, "TH", gradient_needs}},
                             tensors);
  require_matching_axes(roles, tensors);
  return roles;
}

std::vector<Role> gelu_roles(const TensorMap& tensors) {
  return elementwise_roles(tensors, {"input"}, {"input", "grad_output"});
}

Reference gelu_reference(const Problem& problem, const std::string& result,
                         const Assumptions& /*assumptions*/) {
  const Tensor x = problem.operands.at("input");
  const auto dy = result == "output" ? std::nullopt : problem.find("grad_output");
  return rowwise_reference(x.shape(), [=](const Region& region) {
    Terms terms{.value = read_region(x, region), .wide = read_region(dy.value_or(x), region)};
    for (Index i = 0; i < region.size(); ++i) {
      const double multiplier = terms.wide[i];
      terms.value[i] = dy ? multiplier * gelu_slope(terms.value[i]) : gelu(terms.value[i]);
      // 1 + erf(x) cancels for negative x, so the error follows the multiplier, not the result.
      terms.wide[i] = square(2 * kFp32Unit * multiplier);
    }
    return terms;
  });
}

std::vector<Role> residual_roles(const TensorMap& tensors) {
  return elementwise_roles(tensors, {"input", "branch"}, {"input", "branch"});
}

Reference residual_reference(const Problem& problem, const std::string& /*result*/,
                             const Assumptions& /*assumptions*/) {
  const Tensor sum =
      summed({problem.operands.at("input"),
              problem.operands.at("branch").reshaped(problem.operands.at("input").shape())},
             DType::fp64);
  return rowwise_reference(sum.shape(),
                           [=](const Region& region) { return Terms{read_region(sum, region)}; });
}

}  // namespace

const Formula kGeluFormula{"gelu", gelu_roles, gelu_reference};
const Formula kResidualFormula{"residual", residual_roles, residual_reference};

}  // namespace shardiff
