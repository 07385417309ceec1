#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/mesh/mesh.hpp"

namespace shardiff {

// How the ranks along one axis of a mesh hold a tensor.
struct Placement {
  enum class Kind : std::uint8_t {
    replicate,
    partial,  // each holds a term of its sum
    shard,    // each holds a run of `dim`
    fused,    // each holds its part of every section of `dim`, one after another
    flat,     // each holds a run of its elements, and the last may be padded
    blocks,   // no axis has this: it sums up axes that split the tensor in several ways
  };
  Kind kind = Kind::replicate;
  int dim = 0;
  std::vector<Index> sections{};  // of a fused tensor, as sizes or as ratios
};

// A placement for each axis of the mesh. Without a mesh there is one placement, and its axis is as
// long as it takes to hold the tensor; any further ranks hold further copies.
struct Layout {
  std::vector<Placement> placements{Placement{}};
  Mesh mesh{};

  [[nodiscard]] static Layout of(Placement::Kind kind, int dim = 0) { return {{{kind, dim}}}; }
  // What the placements amount to, without the axes that only replicate.
  [[nodiscard]] Placement overall() const;
  // How many ranks' terms each element is the sum of, on a mesh.
  [[nodiscard]] Index partial_terms() const;
};
using Layouts = std::map<std::string, Layout>;  // by name, or by a pattern with * and ?

// One placement, or one for each axis of `mesh` with / between them.
[[nodiscard]] Layout parse_layout(const std::string& text, const Mesh& mesh = {});
[[nodiscard]] std::string layout_text(const Layout& layout);
[[nodiscard]] std::optional<Layout> layout_for(const Layouts& layouts, const std::string& name);

}  // namespace shardiff
