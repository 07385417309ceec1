#pragma once

#include "shardiff/backend/kernels/clip.hpp"
#include "shardiff/numeric/random.hpp"

// Kernels that examine a GPU, and are no part of any operator.
namespace shardiff {

// A fingerprint of each chunk of 32-bit words, so that results are compared without leaving the
// device. Integer sums have no order to depend on.
struct Fingerprint {
  static constexpr const char* kName = "fingerprint";
  static constexpr int kLanes = 256;
  Span<const std::uint32_t> words;
  Span<std::uint64_t> sums;

  struct Shared {
    std::uint64_t sum[kLanes];
  };
  [[nodiscard]] Index blocks() const { return sums.size; }
  template <class Visit>
  void spans(Visit visit) {
    visit(words), visit(sums);
  }

  template <class Team>
  SHARDIFF_HOST_DEVICE void operator()(Team team, Index chunk, Shared& s) const {
    const Index first = chunk * kClipChunk;
    const Index end = first + kClipChunk < words.size ? first + kClipChunk : words.size;
    team.each(kLanes, [&](Index lane) {
      std::uint64_t sum = 0;
      for (Index i = first + lane; i < end; i += kLanes)
        sum += mix_bits(mix_bits(static_cast<std::uint64_t>(i) + 1) + words[i]);
      s.sum[lane] = sum;
    });
    merge_lanes(team, kLanes, false, [&](Index a, Index b) { s.sum[a] += s.sum[b]; });
    team.each(1, [&](Index) { sums[chunk] = s.sum[0]; });
  }
};

// The arguments of the one kernel that only a device has: dot products on its tensor cores.
struct TensorCoreDots {
  const float* a;
  const float* b;
  float* c;  // replaced by the result
  Index k;
  DType input;
  DType accumulator;
};

}  // namespace shardiff
