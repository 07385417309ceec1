#pragma once

#include <variant>

#include "shardiff/backend/kernels/norm.hpp"
#include "shardiff/backend/kernels/probes.hpp"

// The kernels that a backend can launch.
namespace shardiff {

using Kernel = std::variant<RowMoments, NormOutput, RowGradientSums, NormGradInput, ColumnSums,
                            ChunkPowers, ScaleValues, Fingerprint>;

void run_on_host(const Kernel& kernel);

}  // namespace shardiff
