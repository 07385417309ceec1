#pragma once

#include <cstdint>
#include <string_view>

#include "shardiff/numeric/compiler.hpp"
#include "shardiff/numeric/dtype.hpp"

namespace shardiff {

// The output function of SplitMix64 (Steele, Lea and Flood, 2014).
SHARDIFF_HOST_DEVICE constexpr std::uint64_t mix_bits(std::uint64_t z) {
  z = (z ^ (z >> 30U)) * 0xbf58476d1ce4e5b9ULL;
  z = (z ^ (z >> 27U)) * 0x94d049bb133111ebULL;
  return z ^ (z >> 31U);
}

// Random values that depend only on a seed, a name and a position. They use IEEE basic operations
// and no libm call, so every machine draws the same bits.
class RandomStream {
 public:
  RandomStream(Index seed, std::string_view name);

  [[nodiscard]] std::uint64_t bits(Index position) const {
    return mix_bits(key_ + (static_cast<std::uint64_t>(position) * 0x9e3779b97f4a7c15ULL));
  }
  [[nodiscard]] Index below(Index limit, Index position) const {
    return static_cast<Index>(bits(position) % static_cast<std::uint64_t>(limit));
  }
  void uniform(Index begin, Index count, float* out) const;  // in [0, 1)
  void normal(Index begin, Index count, float* out) const;

 private:
  std::uint64_t key_;
};

}  // namespace shardiff
