#pragma once

#include <functional>

#include "shardiff/backend/backend.hpp"

namespace shardiff {

// Runs each candidate through the backend's own gemm(), twice if it is timed.
[[nodiscard]] std::unique_ptr<GemmBench> host_bench(
    Backend& backend, const Gemm& gemm, bool timed,
    std::function<Candidates(bool exhaustive)> enumerate);

}  // namespace shardiff
