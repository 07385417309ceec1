#pragma once

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/tensor.hpp"

// A tensor that is stored as boxes at known offsets, as checkpoints do with any mesh.
namespace shardiff {

struct Box {
  Shape offsets;
  Tensor tensor;
};

// The boxes leave a hole, overlap, or do not fit the whole. It says where.
class IncompleteTensor : public InputError {
 public:
  using InputError::InputError;
};

// Such as [0:64, 32:48].
[[nodiscard]] std::string box_text(const Shape& offsets, const Shape& sizes);

// A view, which reads from the boxes on demand.
[[nodiscard]] Tensor assemble(const Shape& shape, std::vector<Box> boxes);

}  // namespace shardiff
