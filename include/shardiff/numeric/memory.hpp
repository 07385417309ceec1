#pragma once

#include <cstddef>
#include <string_view>

// How much memory this process may still use.
namespace shardiff {

// What `ulimit -v` and `ulimit -d` still leave. Infinite without such a limit.
[[nodiscard]] double address_space_left();

// Refuses work that needs more than the machine, the cgroup or that limit leaves.
void require_memory(double bytes, std::string_view what);

}  // namespace shardiff
