#include "shardiff/judge/formula.hpp"

#include "shardiff/numeric/error.hpp"

namespace shardiff {

char Role::axis_at(int dim, int dimensions) const {
  if (has_tokens()) return dim + 1 == dimensions ? axes.back() : 'T';
  return dim < std::ssize(axes) ? axes[dim] : '\0';
}

Problem::Problem(const Formula& what, TensorMap tensors, Constants values, Index ranks)
    : formula(&what), operands(std::move(tensors)), constants(values), averaged_over(ranks) {
  if (formula->prepare != nullptr) formula->prepare(*this);
}

std::optional<Tensor> find_tensor(const TensorMap& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  return found == tensors.end() ? std::nullopt : std::optional(found->second);
}

std::vector<Role> present_roles(const std::vector<Role>& all, const TensorMap& tensors) {
  std::vector<Role> roles;
  for (Role role : all) {
    if (!tensors.contains(role.name)) continue;
    Strings needs;
    for (const auto& need : role.needs) {
      const bool optional = need.ends_with('?');
      const std::string name = optional ? need.substr(0, need.size() - 1) : need;
      if (tensors.contains(name)) {
        needs.push_back(name);
      } else if (!optional) {
        throw InputError(
            "'{0}' cannot be judged without '{1}'. Save it too, or map its name with --name "
            "{1}=NAME",
            role.name, name);
      }
    }
    if (const DType dtype = tensors.at(role.name).dtype(); !is_float(dtype)) {
      throw InputError(
          "'{}' is {}, and only floating-point tensors can be judged. Use shardiff compare",
          role.name, name_of(dtype));
    }
    role.needs = needs;
    roles.push_back(std::move(role));
  }
  return roles;
}

void require_matching_axes(const std::vector<Role>& roles, const TensorMap& tensors) {
  std::map<char, std::pair<Index, const Role*>> seen;
  for (const auto& role : roles) {
    const Tensor& tensor = tensors.at(role.name);
    const bool activation = role.has_tokens();
    if (activation ? tensor.dimensions() == 0 : tensor.dimensions() != std::ssize(role.axes)) {
      throw InputError("'{}' has the shape {}, and should have {}{}", role.name,
                       shape_text(tensor.shape()), activation ? "at least " : "",
                       counted(activation ? 1 : std::ssize(role.axes), "dimension"));
    }
    for (std::size_t i = 0; i < role.axes.size(); ++i) {
      const Index size = i + 1 == role.axes.size() ? tensor.cols() : tensor.rows();
      const auto [known, other] = seen.try_emplace(role.axes[i], size, &role).first->second;
      if (known != size) {
        throw InputError(
            "'{}' of shape {} does not fit '{}' of shape {}. Linear weights are [out, in]",
            role.name, shape_text(tensor.shape()), other->name,
            shape_text(tensors.at(other->name).shape()));
      }
    }
  }
}

Strings names_after(std::string_view prefix, const TensorMap& tensors) {
  Strings names;
  for (auto entry = tensors.lower_bound(std::string(prefix));
       entry != tensors.end() && entry->first.starts_with(prefix); ++entry) {
    names.push_back(entry->first.substr(prefix.size()));
  }
  return names;
}

TensorMap tensors_under(const std::string& prefix, const TensorMap& tensors) {
  TensorMap found;
  for (const auto& name : names_after(prefix, tensors)) found[name] = tensors.at(prefix + name);
  return found;
}

}  // namespace shardiff
