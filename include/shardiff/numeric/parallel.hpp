#pragma once

#include <functional>

#include "shardiff/numeric/dtype.hpp"

namespace shardiff {

// The processors that this process may use, or SHARDIFF_THREADS. No result depends on it.
[[nodiscard]] Index worker_count();

// Runs task(0) ... task(count - 1) on the workers, and rethrows the first failure.
// Inside a task it runs them in turn.
void parallel_for(Index count, const std::function<void(Index)>& task);

// Cuts [0, size) into runs of `grain`, and calls task(begin, count) on each.
void parallel_runs(Index size, Index grain, const std::function<void(Index, Index)>& task);

// Elements a task should take at once: enough to pay for the call, few enough to stay in cache.
inline constexpr Index kGrain = Index{1} << 16;

}  // namespace shardiff
