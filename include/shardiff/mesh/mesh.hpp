#pragma once

#include <string>
#include <utility>
#include <vector>

#include "shardiff/numeric/dtype.hpp"

namespace shardiff {

inline constexpr Index kMaxRanks = 1024;

// One axis of a mesh. It divides the ranks into groups of `size`, whose members are `stride` ranks
// apart and differ in no other coordinate.
struct MeshAxis {
  Index size = 1;
  Index stride = 1;
  std::string name{};

  [[nodiscard]] Index position(Index rank) const { return rank / stride % size; }
  // The first rank of the group.
  [[nodiscard]] Index leader(Index rank) const { return rank - (position(rank) * stride); }
  // Equal for axes that make the same groups.
  [[nodiscard]] std::pair<Index, Index> grouping() const { return {size, stride}; }
};

// Ranks on a grid with named axes. As in PyTorch's DeviceMesh, consecutive ranks lie along the
// last.
class Mesh {
 public:
  Mesh() = default;
  explicit Mesh(const std::vector<std::pair<std::string, Index>>& sizes);

  [[nodiscard]] Index size() const;
  [[nodiscard]] const std::vector<MeshAxis>& axes() const { return axes_; }
  [[nodiscard]] const MeshAxis& axis(std::string_view name) const;

 private:
  std::vector<MeshAxis> axes_;
};

// From text such as "dp=2,tp=4".
[[nodiscard]] Mesh parse_mesh(const std::string& text);

// The last axis of each mesh that the ranks could form, from groups of 1 to the group of all.
// Files do not say which mesh wrote them, so a search for a cause tries these.
[[nodiscard]] std::vector<MeshAxis> possible_groups(Index ranks);

}  // namespace shardiff
