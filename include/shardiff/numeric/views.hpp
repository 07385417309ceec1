#pragma once

#include <vector>

#include "shardiff/numeric/tensor.hpp"

// Tensors that read other tensors on demand. None of these copies its source.
namespace shardiff {

struct Range {
  Index begin = 0;
  Index size = 0;
  [[nodiscard]] Index end() const { return begin + size; }
  bool operator==(const Range&) const = default;
};

// Part `part` of `parts`, cut as torch.chunk does. Late parts may be short or empty.
[[nodiscard]] Range chunk(Index extent, Index parts, Index part);
[[nodiscard]] std::vector<Range> chunks(Index extent, Index parts);

// The elements between one step along `dim` and the next.
[[nodiscard]] Index stride_of(const Shape& shape, int dim);

[[nodiscard]] Tensor slice(const Tensor& tensor, int dim, Range range);
[[nodiscard]] Tensor concatenate(const std::vector<Tensor>& parts, int dim);

// Element i comes from storage[offset + sum(index * strides)]. Refuses a view that leaves it.
[[nodiscard]] Tensor strided(const Tensor& storage, Shape shape, const Shape& strides,
                             Index offset);
[[nodiscard]] Tensor transposed(const Tensor& matrix);
[[nodiscard]] Tensor byte_swapped(const Tensor& tensor);
[[nodiscard]] Tensor filled(DType dtype, Shape shape, float value);

// Passes the values through `change` in fp32, and rounds them to `dtype`.
[[nodiscard]] Tensor mapped(const Tensor& tensor, DType dtype,
                            std::function<void(float* values, Index count)> change);
[[nodiscard]] Tensor converted(const Tensor& tensor, DType dtype);
[[nodiscard]] Tensor scaled(const Tensor& tensor, float factor, DType dtype);
// The values after a cast, held in fp32.
[[nodiscard]] Tensor after_cast(const Tensor& tensor, Cast cast);

// The sum of equal-shaped tensors, taken in fp64 and rounded once to `dtype`.
[[nodiscard]] Tensor summed(const std::vector<Tensor>& parts, DType dtype);

// The first `most` elements, flat: enough to rule out most guesses about a tensor cheaply.
[[nodiscard]] Tensor first_elements(const Tensor& tensor, Index most);

// Whether every value, as fp32, is one that `dtype` has too.
[[nodiscard]] bool holds_only(DType dtype, const Tensor& tensor);

// Whether every bit is zero, as in padding.
[[nodiscard]] bool is_blank(const Tensor& tensor);

}  // namespace shardiff
