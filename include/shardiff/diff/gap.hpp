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

}  // namespace shardiff
