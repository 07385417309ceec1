#pragma once

#include <cmath>

#include "shardiff/backend/kernels/styles.hpp"
#include "shardiff/backend/kernels/team.hpp"
#include "shardiff/numeric/rounding.hpp"

// The kernels of gradient clipping.
namespace shardiff {

inline constexpr int kClipLanes = 512;
inline constexpr Index kClipChunk = 65536;

// Adds, or for the infinity norm takes the larger. A NaN is never lost.
SHARDIFF_HOST_DEVICE inline float combine_powers(NormType type, float a, float b) {
  if (type != NormType::infinity) return a + b;
  // NOLINTNEXTLINE(misc-redundant-expression): a NaN test for both compilers
  return a > b || a != a ? a : b;
}

// For each chunk of 65,536, the sum of |x|^p in 512 lanes.
struct ChunkPowers {
  static constexpr const char* kName = "chunk_powers";
  In x;
  Out totals;
  NormType type;
  DType square_dtype;  // fp32 in correct code

  struct Shared {
    float total[kClipLanes];
  };
  [[nodiscard]] Index blocks() const { return totals.size; }
  template <class Visit>
  void spans(Visit visit) {
    visit(x), visit(totals);
  }

  template <class Team>
  SHARDIFF_HOST_DEVICE void operator()(Team team, Index chunk, Shared& s) const {
    const float* values = x.data + (chunk * kClipChunk);
    const Index left = x.size - (chunk * kClipChunk);
    const NormType p = type;
    const DType squares = square_dtype;
    team.each(kClipLanes, [&](Index lane) { s.total[lane] = 0; });
    const Index count = left < kClipChunk ? left : kClipChunk;
    if (p == NormType::two && squares == DType::fp32) {
      // The usual case of the loop below, without the choices that keep it from vectorising.
      deal_to_lanes(team, count, kClipLanes, 1,
                    [&](Index lane, Index i) { s.total[lane] += values[i] * values[i]; });
    } else {
      deal_to_lanes(team, count, kClipLanes, 1, [&](Index lane, Index i) {
        const float squared = round_activation(values[i] * values[i], squares);
        s.total[lane] =
            combine_powers(p, s.total[lane], p == NormType::two ? squared : fabsf(values[i]));
      });
    }
    merge_lanes(team, kClipLanes, false,
                [&](Index a, Index b) { s.total[a] = combine_powers(p, s.total[a], s.total[b]); });
    team.each(1, [&](Index) { totals[chunk] = s.total[0]; });
  }
};

struct ScaleValues {
  static constexpr const char* kName = "scale_values";
  Out x;
  float factor;

  using Shared = NoShared;
  [[nodiscard]] Index blocks() const { return ceil_div(x.size, kClipChunk); }
  template <class Visit>
  void spans(Visit visit) {
    visit(x);
  }

  template <class Team>
  SHARDIFF_HOST_DEVICE void operator()(Team team, Index chunk, Shared& /*unused*/) const {
    float* values = x.data + (chunk * kClipChunk);
    const Index left = x.size - (chunk * kClipChunk);
    const float by = factor;
    team.each(left < kClipChunk ? left : kClipChunk, [&](Index i) { values[i] *= by; });
  }
};

}  // namespace shardiff
