#pragma once

#include <optional>
#include <span>
#include <vector>

#include "shardiff/numeric/dtype.hpp"

namespace shardiff {

struct LeastSquares {
  std::vector<double> weights;
  double misfit = 0;  // the sum of the squares of what they leave
  // Of each weight, if the elements have a variance of 1.
  std::vector<double> variances;
};

// The weights with which some terms come nearest to `result`. The terms lie one after another, and
// each is as long as the result. Nothing if there are no more elements than terms, or if a term has
// less than `least_own_share` of its squares beyond a mix of the earlier ones.
[[nodiscard]] std::optional<LeastSquares> least_squares(std::vector<double> terms,
                                                        std::span<const double> result,
                                                        double least_own_share);

}  // namespace shardiff
