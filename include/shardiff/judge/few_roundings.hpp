#pragma once

#include "shardiff/numeric/tensor.hpp"

// How far apart two tensors may be when there is no reference for either.
namespace shardiff {

// The roundoff of the arithmetic that makes values of `dtype`, before they are cast to it. fp8 is
// cast from 16 bits or more, and fp32 sums of thousands of terms gather many roundings.
[[nodiscard]] double shared_unit(DType dtype);
// The relative rms difference that a few roundings can leave.
[[nodiscard]] double few_roundings(DType dtype);

// Whether a few roundings to `dtype`, of numbers of the tensor's typical size, could leave this.
[[nodiscard]] bool within_few_roundings(const Tensor& expected, const Tensor& actual, DType dtype);

}  // namespace shardiff
