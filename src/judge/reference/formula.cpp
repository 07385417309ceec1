#include "shardiff/judge/formula.hpp"

#include <algorithm>

#include "shardiff/numeric/error.hpp"

namespace shardiff {

bool Role::has_axis(const std::string& axis) const { return std::ranges::count(axes, axis) > 0; }

std::string Role::axis_at(int dim, int dimensions) const {
  if (has_tokens()) return dim + 1 == dimensions ? axes.back() : kTokenAxis;
  return dim < std::ssize(axes) ? axes[dim] : "";
}

Problem::Problem(FormulaPointer what, TensorMap tensors)
    : formula(std::move(what)),
      operands(std::move(tensors)),
      measured(std::make_shared<const std::any>(formula->measure(operands))) {}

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
    const DType dtype = tensors.at(role.name).dtype();
    if (role.use == Role::Use::integer && is_float(dtype))
      throw InputError("'{}' is {}, and should hold integers", role.name, name_of(dtype));
    if (role.use != Role::Use::integer && !is_float(dtype)) {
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
  std::map<std::string, std::pair<Index, const Role*>> seen;
  for (const auto& role : roles) {
    const Tensor& tensor = tensors.at(role.name);
    const bool activation = role.has_tokens();
    if (activation ? tensor.dimensions() == 0 : tensor.dimensions() != std::ssize(role.axes)) {
      throw InputError("'{}' has the shape {}, and should have {}{}", role.name,
                       shape_text(tensor.shape()), activation ? "at least " : "",
                       counted(activation ? 1 : std::ssize(role.axes), "dimension"));
    }
    for (std::size_t i = 0; i < role.axes.size(); ++i) {
      const auto dim = static_cast<int>(activation ? tensor.dimensions() - 1 : i);
      const Index tokens = role.axes.size() == 1 ? tensor.size() : tensor.rows();
      const Index size = activation && i == 0 ? tokens : tensor.extent(dim);
      const auto [known, other] = seen.try_emplace(role.axes[i], size, &role).first->second;
      if (known != size) {
        throw InputError(
            "'{}' of shape {} does not fit '{}' of shape {}: they should be [{}] and [{}]",
            role.name, shape_text(tensor.shape()), other->name,
            shape_text(tensors.at(other->name).shape()), joined(role.axes, ", "),
            joined(other->axes, ", "));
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
