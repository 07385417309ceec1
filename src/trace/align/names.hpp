#pragma once

#include "shardiff/capture/graph.hpp"

namespace shardiff {

// A pipeline stage may number its layers from zero, and a rank its experts. Where the reference
// has names that no rank has, this gives each such module the number of the one with its weights.
void renumber_modules(const StepGraph& reference, StepGraph& candidate);

}  // namespace shardiff
