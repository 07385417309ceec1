#pragma once

#include "shardiff/judge/reference.hpp"

// References for results that are sums.
namespace shardiff {

// A matrix, or its transpose.
struct Factor {
  Tensor matrix;
  bool transposed = false;
};

// a b + addend, where a is [rows, k] and b is [k, cols] after any transposition.
[[nodiscard]] Reference product_reference(const Factor& a, const Factor& b,
                                          const std::optional<Tensor>& addend, Shape shape,
                                          const Assumptions& assumptions);

// The sums down the columns of a [length, cols] matrix of terms. The terms' own `wide` and
// `narrow` variances, where they have any, add up too.
[[nodiscard]] Reference column_sum_reference(const std::function<Terms(const Region&)>& terms,
                                             Index length, Index cols,
                                             const Assumptions& assumptions);
[[nodiscard]] Reference column_sum_reference(const Tensor& matrix, const Assumptions& assumptions);

// The flat sum of a tensor along its first dimension, over `divisor`. Each term is first multiplied
// by its weight, if there are any.
[[nodiscard]] Reference stacked_sum_reference(const Tensor& stack, Index divisor,
                                              const std::vector<double>& weights,
                                              const Assumptions& assumptions);

}  // namespace shardiff
