
#include "formula.hpp"

#include "shardiff/judge/sum_reference.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

std::string parameter_name(const std::string& tensor) {
  return tensor.substr(tensor.find('.') + 1);
}

std::vector<Role> paired_roles(const TensorMap& tensors, const Role& operand,
                               const std::string& result, bool stacked) {
  std::vector<Role> roles;
  for (const auto& name : names_after(operand.name, tensors)) {
    const Tensor& source = tensors.at(operand.name + name);
    const auto made = tensors.find(result + name);
    if (made == tensors.end()) continue;
    const Index copies = stacked && source.dimensions() > 0 ? source.extent(0) : 1;
    if (source.size() != copies * made->second.size() || copies == 0 ||
        (stacked && source.dimensions() < 2)) {
      throw InputError("'{}{}' of shape {} does not fit '{}' of shape {}", operand.name, name,
                       shape_text(source.shape()), made->first, shape_text(made->second.shape()));
    }
    roles.push_back({operand.name + name, operand.kind, operand.phase, operand.axes});
    roles.push_back({made->first, Role::Kind::result, operand.phase, {}, {operand.name + name}});
  }
  return present_roles(roles, tensors);
}

}  // namespace

std::vector<Role> AverageFormula::roles(const TensorMap& tensors) const {
  return paired_roles(tensors, {"local.", Role::Kind::activation, Phase::backward, {"ranks"}},
                      "grad.", true);
}

Reference AverageFormula::reference(const Problem& problem, const std::string& result,
                                    const Assumptions& assumptions) const {
  const Tensor& local = problem.operands.at("local." + parameter_name(result));
  Reference reference = stacked_sum_reference(local, averaged_over, weights, assumptions);
  reference.tile = [tile = reference.tile, on_wire = loss_scale](const Region& region) {
    Terms sums = tile(region);
    for (double& peak : sums.peak) peak *= on_wire;
    return sums;
  };
  reference.intermediate = "the sum of the ranks' scaled gradients";
  return reference;
}

std::vector<Role> GatherFormula::roles(const TensorMap& tensors) const {
  return paired_roles(tensors, {"param.", Role::Kind::parameter, Phase::forward}, "gathered.",
                      false);
}

Reference GatherFormula::reference(const Problem& problem, const std::string& result,
                                   const Assumptions& /*assumptions*/) const {
  const Tensor source = problem.operands.at("param." + parameter_name(result)).flattened();
  Reference reference = rowwise_reference(
      source.shape(), [=](const Region& region) { return Terms{read_region(source, region)}; });
  reference.exact = true;
  return reference;
}

}  // namespace shardiff
