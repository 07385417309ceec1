#include "formula.hpp"

#include "gelu.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

std::vector<Role> elementwise_roles(const TensorMap& tensors, const Strings& output_needs,
                                    const Strings& gradient_needs) {
  using enum Role::Kind;
  auto roles = present_roles(
      {{"input", activation, Phase::forward, {kTokenAxis, "width"}},
       {"branch", activation, Phase::forward, {kTokenAxis, "width"}},
       {"grad_output", activation, Phase::backward, {kTokenAxis, "width"}},
       {"output", result, Phase::forward, {kTokenAxis, "width"}, output_needs},
       {"grad_input", result, Phase::backward, {kTokenAxis, "width"}, gradient_needs}},
      tensors);
  require_matching_axes(roles, tensors);
  return roles;
}

}  // namespace

std::vector<Role> GeluFormula::roles(const TensorMap& tensors) const {
  return elementwise_roles(tensors, {"input"}, {"input", "grad_output"});
}

Reference GeluFormula::reference(const Problem& problem, const std::string& result,
                                 const Assumptions& /*assumptions*/) const {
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

std::vector<Role> ResidualFormula::roles(const TensorMap& tensors) const {
  auto roles = elementwise_roles(tensors, {"input", "branch"}, {});
  std::erase_if(roles,
                [](const Role& role) { return role.phase == Phase::backward && role.is_result(); });
  return roles;
}

Reference ResidualFormula::reference(const Problem& problem, const std::string& /*result*/,
                                     const Assumptions& /*assumptions*/) const {
  const Tensor sum =
      summed({problem.operands.at("input"),
              problem.operands.at("branch").reshaped(problem.operands.at("input").shape())},
             DType::fp64);
  return rowwise_reference(sum.shape(),
                           [=](const Region& region) { return Terms{read_region(sum, region)}; });
}

}  // namespace shardiff
