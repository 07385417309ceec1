#include "shardiff/numeric/parallel.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "shardiff/numeric/text.hpp"

namespace shardiff {
namespace {

thread_local bool inside_task = false;

Index count_workers() {
  constexpr Index kMost = 32;  // each worker holds a tile, and memory bandwidth runs out first
  if (const char* asked = std::getenv("SHARDIFF_THREADS")) {
    return std::clamp<Index>(to_integer(asked).value_or(1), 1, kMost);
  }
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) != 0) return 1;
  return std::clamp<Index>(CPU_COUNT(&allowed), 1, kMost);
}

}  // namespace

Index worker_count() {
  static const Index count = count_workers();
  return count;
}

void parallel_for(Index count, const std::function<void(Index)>& task) {
  if (count <= 1 || inside_task || worker_count() == 1) {
    for (Index i = 0; i < count; ++i) task(i);
    return;
  }
  std::atomic<Index> next = 0;
  std::exception_ptr failure;
  std::mutex failure_lock;
  const auto work = [&] {
    inside_task = true;
    try {
      for (Index i = next++; i < count; i = next++) task(i);
    } catch (...) {
      next = count;
      const std::scoped_lock hold(failure_lock);
      if (!failure) failure = std::current_exception();
    }
    inside_task = false;
  };
  {
    std::vector<std::jthread> helpers;
    try {
      for (Index i = 1; i < std::min(count, worker_count()); ++i) helpers.emplace_back(work);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // Under a limit on threads or memory, fewer of them do the same work.
    }
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

void parallel_runs(Index size, Index grain, const std::function<void(Index, Index)>& task) {
  parallel_for(ceil_div(size, grain),
               [&](Index run) { task(run * grain, std::min(grain, size - (run * grain))); });
}

}  // namespace shardiff
