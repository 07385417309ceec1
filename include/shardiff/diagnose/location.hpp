#pragma once

#include "shardiff/diagnose/judgement.hpp"

namespace shardiff {

// Says where the outliers of a result lie: on which ranks, rows and columns, and in what pattern.
[[nodiscard]] Location locate(const Outliers& outliers, const Joined& held, Index copy_rank,
                              const Shape& shape);

[[nodiscard]] DifferenceMap map_difference(const Tensor& expected, const Joined& actual);

}  // namespace shardiff
