#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardiff/mesh/chunk.hpp"
#include "shardiff/mesh/layout.hpp"

namespace shardiff {

// The run of some dimension that a rank holds, or works on.
struct Share {
  Index rank = 0;
  Range range;
};

// One tensor as the ranks hold it.
struct Joined {
  Layout layout;
  Placement placement;  // the layout's overall one
  std::vector<Chunk> chunks;
  // The whole tensor as each replica, or each group of shards, holds it. Equal ones are merged.
  struct Copy {
    Index rank;
    Tensor tensor;
  };
  std::vector<Copy> copies{};

  [[nodiscard]] const Tensor& tensor() const { return copies.front().tensor; }
  [[nodiscard]] std::vector<Tensor> held_tensors() const;
  [[nodiscard]] bool replicas_agree() const { return copies.size() == 1; }
  [[nodiscard]] bool is(Placement::Kind kind) const { return placement.kind == kind; }
  [[nodiscard]] bool on_mesh() const { return !layout.mesh.axes().empty(); }
  // The dimensions that some axis cuts. Flat shards cut none.
  [[nodiscard]] std::vector<int> cut_dimensions() const;
  // Each rank's run of a dimension. On a mesh, each run is listed once, with its first rank.
  [[nodiscard]] std::vector<Share> shares(int dim) const;
  // A chunk's run of the one dimension that is cut, or of the elements for flat shards.
  [[nodiscard]] Range range_of(const Chunk& held) const { return held.along(placement.dim); }
};

// Places the chunks. Without a layout, a chunk of the full shape is a replica, and otherwise the
// one dimension that differs is the sharded one. Throws InputError where they do not make up
// `full`.
[[nodiscard]] Joined join(const std::string& name, const Shape& full, std::vector<Chunk> chunks,
                          const std::optional<Layout>& layout);
[[nodiscard]] Joined join(const std::string& name, const Shape& full,
                          const std::vector<TensorMap>& ranks, const Layouts& layouts);

}  // namespace shardiff
