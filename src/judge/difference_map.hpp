#pragma once

#include "shardiff/judge/judgement.hpp"
#include "shardiff/mesh/join.hpp"

namespace shardiff {

[[nodiscard]] DifferenceMap map_difference(const Tensor& expected, const Joined& actual);

}  // namespace shardiff
