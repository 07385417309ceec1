#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardiff/diff/difference.hpp"
#include "shardiff/diff/layout.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {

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

// Of copies that disagree, the difference of the one that is furthest off.
[[nodiscard]] Difference furthest_difference(const Tensor& expected, const Joined& actual,
                                             Tolerance tolerance);

}  // namespace shardiff
