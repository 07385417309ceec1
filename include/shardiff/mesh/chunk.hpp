#pragma once

#include <string>
#include <vector>

#include "shardiff/numeric/views.hpp"

namespace shardiff {

// The block of a tensor that one rank holds. A flat shard is a block of the flattened tensor.
struct Chunk {
  Index rank = 0;
  Tensor tensor;
  Shape offsets{};  // of its first element, in every dimension
  Shape sizes{};    // its tensor's shape, without any padding

  [[nodiscard]] Range along(int dim) const { return {offsets[dim], sizes[dim]}; }
};

// What each rank holds under `name`, not yet placed. Ranks without it, as in a pipeline, are left
// out.
[[nodiscard]] std::vector<Chunk> chunks_of(const std::vector<TensorMap>& ranks,
                                           const std::string& name);

// The tensor that the chunks make up, in any order, without copying them. Throws InputError where
// they leave a gap or overlap.
[[nodiscard]] Tensor assemble(const Shape& full, const std::vector<Chunk>& chunks);

}  // namespace shardiff
