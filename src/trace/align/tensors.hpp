#pragma once

#include "weights.hpp"

// Pairs the modules' tensors of two implementations, whatever modules have them.
namespace shardiff {

// Calls `weights.pair_the_rest`. The candidate's calls then have the reference's names, and each of
// its values is there once for each of the reference's tensors that it stands for.
void pair_tensors(const StepGraph& reference, StepGraph& candidate, WeightPairing& weights);

// Keeps these values, in this order. One may be there several times.
void keep_values(StepGraph& graph, const std::vector<Index>& kept);

}  // namespace shardiff
