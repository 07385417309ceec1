#pragma once

#include "shardiff/numeric/tensor.hpp"

namespace shardiff {

// The size and form of the difference between two tensors, over elements finite in both.
struct Gap {
  Index non_finite = 0;  // places where just one of them is finite
  double expected_rms = 0;
  double expected_max = 0;
  double rms = 0;
  double max = 0;
  double max_relative = 0;  // relative to |expected|, or to `floor` below that
  double max_excess = 0;    // of the difference over rtol |expected|
  double factor = 1;        // the least-squares fit of actual = factor * expected

  [[nodiscard]] double relative_rms() const { return rms == 0 ? 0 : rms / expected_rms; }
};

[[nodiscard]] Gap measure_gap(const Tensor& expected, const Tensor& actual, double rtol = 0,
                              double floor = 1e-300);

// The roundoff of the arithmetic that makes values of `dtype`, before they are cast to it. fp8 is
// cast from 16 bits or more, and fp32 sums of thousands of terms gather many roundings.
[[nodiscard]] double shared_unit(DType dtype);
// The relative rms difference that a few roundings can leave.
[[nodiscard]] double few_roundings(DType dtype);

// Whether a few roundings to `dtype`, of numbers of the tensor's typical size, could leave this.
[[nodiscard]] bool within_few_roundings(const Tensor& expected, const Tensor& actual, DType dtype);

}  // namespace shardiff
