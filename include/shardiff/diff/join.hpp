#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/numeric/views.hpp"

namespace shardiff {

// How ranks hold one logical tensor.
struct Layout {
  enum class Kind : std::uint8_t { replica, partial, dim, fused, flat };
  Kind kind = Kind::replica;
  int dim = 0;
  Index group = 0;  // ranks that share one copy of a flat tensor; 0 to tell from the sizes
  std::vector<Index> sections{};  // of a fused tensor, as sizes or as ratios
};
using Layouts = std::map<std::string, Layout>;  // by name, or by a pattern with * and ?

[[nodiscard]] Layout parse_layout(const std::string& text);
[[nodiscard]] std::string layout_text(const Layout& layout);
[[nodiscard]] bool name_matches(const std::string& pattern, const std::string& name);
[[nodiscard]] std::optional<Layout> layout_for(const Layouts& layouts, const std::string& name);

struct Piece {
  Index rank = 0;
  Tensor tensor;
  Range range;  // along layout.dim; of flat elements for a flat layout
};

struct Joined {
  Layout layout;
  std::vector<Piece> pieces;
  // The logical tensor as each replica, or each group of shards, holds it. Equal ones are merged.
  struct Copy {
    Index rank;
    Tensor tensor;
  };
  std::vector<Copy> copies;

  [[nodiscard]] const Tensor& tensor() const { return copies.front().tensor; }
  [[nodiscard]] std::vector<Tensor> held_tensors() const;
  [[nodiscard]] bool replicas_agree() const { return copies.size() == 1; }
  [[nodiscard]] bool sharded_along(int dim) const {
    return (layout.kind == Layout::Kind::dim || layout.kind == Layout::Kind::fused) &&
           layout.dim == dim;
  }
};

// What each rank holds under `name`. Ranks without it, as in a pipeline, are left out.
[[nodiscard]] std::vector<Piece> pieces_of(const std::vector<TensorMap>& ranks,
                                           const std::string& name);

// Without a layout, a piece of the full shape is a replica, and otherwise the one dimension that
// differs is the sharded one. Throws InputError where the pieces do not make up `full`.
[[nodiscard]] Joined join(const std::string& name, const Shape& full, std::vector<Piece> pieces,
                          const std::optional<Layout>& layout);

}  // namespace shardiff
