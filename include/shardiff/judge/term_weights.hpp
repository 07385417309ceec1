#pragma once

#include <optional>
#include <vector>

#include "shardiff/numeric/views.hpp"

namespace shardiff {

// The least-squares fit of a result as a weighted sum of its terms.
struct TermWeights {
  std::vector<double> weights;
  std::vector<double> errors;  // their standard errors
  double misfit = 0;           // the squares that are left
  double plain_misfit = 0;     // and those that are left if every weight is 1
};

// `stack` has the terms along its first dimension, and `result` should be their sum over `divisor`.
// It uses the first few thousand of `elements`. Nothing if those are too few for so many terms, or
// if the terms cannot be told apart.
[[nodiscard]] std::optional<TermWeights> fit_term_weights(const Tensor& stack, Index divisor,
                                                          const Tensor& result, Range elements);

}  // namespace shardiff
