#pragma once

#include "shardiff/judge/judgement.hpp"
#include "shardiff/mesh/join.hpp"

namespace shardiff {

// Says where the outliers of a result lie: on which ranks, rows and columns, and in what pattern.
[[nodiscard]] Location locate(const Outliers& outliers, const Joined& held, Index copy_rank,
                              const Shape& shape);

}  // namespace shardiff
