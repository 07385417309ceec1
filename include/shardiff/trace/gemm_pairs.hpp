#pragma once

#include "shardiff/capture/graph.hpp"

namespace shardiff {

// One of the reference's matrix products, with what the ranks compute in its place.
struct GemmPair {
  std::string module;
  bool is_backward = false;
  GemmShape whole;
  std::vector<GemmShape> shards;  // distinct, and the largest first. None if the ranks have none
};

// Those of each module's first call, in the reference's order. Layers that a rank numbers from zero
// are given the reference's numbers.
[[nodiscard]] std::vector<GemmPair> pair_gemms(const StepGraph& reference, StepGraph& candidate);

}  // namespace shardiff
