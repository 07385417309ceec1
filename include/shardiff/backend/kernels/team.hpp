#pragma once

#include "shardiff/numeric/compiler.hpp"
#include "shardiff/numeric/dtype.hpp"

// Kernels that the host compiler and nvcc both compile. Their order of operations is the contract.
//
// A kernel is a struct of arguments. It runs as blocks() independent blocks, each worked by a
// team: team.each(n, f) calls f(0) ... f(n - 1), in any order or at once, and then waits for all.
// `shared` is the block's scratch memory. Values are fp32; callers widen and narrow them.
namespace shardiff {

template <class T>
struct Span {
  T* data = nullptr;
  Index size = 0;
  SHARDIFF_HOST_DEVICE T& operator[](Index i) const { return data[i]; }
};
using In = Span<const float>;
using Out = Span<float>;

// Visits the lanes' pairs as a warp-shuffle reduction does: within each warp of 32, then the warps.
template <class Team, class Merge>
SHARDIFF_HOST_DEVICE void merge_lanes(Team team, int lanes, bool nearest_first, Merge merge) {
  for (int step = 0; step < 5; ++step) {
    const int distance = nearest_first ? 1 << step : 16 >> step;
    const int pairs = 16 >> step;
    team.each(lanes / 32 * pairs, [&](Index i) {
      const Index pair = i & (pairs - 1);
      const Index lane = ((i >> (4 - step)) * 32) + (nearest_first ? pair * 2 * distance : pair);
      merge(lane, lane + distance);
    });
  }
  for (int distance = lanes / 2; distance >= 32; distance /= 2) {
    team.each(distance / 32, [&](Index warp) { merge(warp * 32, (warp * 32) + distance); });
  }
}

// Lane l takes elements [l * group, (l + 1) * group) of every run of lanes * group, in order.
template <class Team, class Take>
SHARDIFF_HOST_DEVICE void deal_to_lanes(Team team, Index count, int lanes, int group, Take take) {
  for (Index base = 0; base < count; base += Index{lanes} * group) {
    for (int member = 0; member < group; ++member) {
      const Index active = (count - base - member + group - 1) / group;
      team.each(active < lanes ? active : lanes,
                [&](Index lane) { take(lane, base + (lane * group) + member); });
    }
  }
}

struct NoShared {};

}  // namespace shardiff
