#include "shardiff/mesh/mesh.hpp"

#include <algorithm>
#include <ranges>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {

Mesh::Mesh(const std::vector<std::pair<std::string, Index>>& sizes) {
  Index stride = 1;
  for (const auto& [name, size] : sizes | std::views::reverse) {
    axes_.insert(axes_.begin(), {size, stride, name});
    stride *= size;
  }
}

Index Mesh::size() const { return axes_.empty() ? 1 : axes_.front().size * axes_.front().stride; }

const MeshAxis& Mesh::axis(std::string_view name) const {
  return axes_.at(std::ranges::find(axes_, name, &MeshAxis::name) - axes_.begin());
}

Mesh parse_mesh(const std::string& text) {
  std::vector<std::pair<std::string, Index>> sizes;
  Index ranks = 1;
  for (const auto& axis : split(text, ',')) {
    const Strings fields = split(axis, '=');
    const Index size = fields.size() == 2 ? to_integer(fields[1]).value_or(0) : 0;
    if (size < 1 || fields[0].empty())
      throw InputError("--mesh takes each axis's name and size, such as dp=2,tp=4; not '{}'", text);
    if (size > kMaxRanks / ranks)
      throw InputError("--mesh {} has more ranks than the limit, {}", text, kMaxRanks);
    ranks *= size;
    sizes.emplace_back(fields[0], size);
  }
  return Mesh(sizes);
}

std::vector<MeshAxis> possible_groups(Index ranks) {
  std::vector<MeshAxis> axes;
  for (Index size = 1; size <= ranks; ++size) {
    if (ranks % size == 0) axes.push_back({size});
  }
  return axes;
}

}  // namespace shardiff
