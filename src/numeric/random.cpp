#include "shardiff/numeric/random.hpp"

#include <cmath>
#include <numbers>

#include "shardiff/numeric/rounding.hpp"

namespace shardiff {
namespace {

// ln x = e ln 2 + 2 atanh((m - 1) / (m + 1)), with m within a factor of sqrt 2 of one.
float series_log(float x) {
  constexpr std::int32_t kSqrtHalf = 0x3f3504f3;
  const std::int32_t exponent = (same_bits<std::int32_t>(x) - kSqrtHalf) >> 23;
  const auto m = same_bits<float>(same_bits<std::int32_t>(x) - (exponent * (1 << 23)));
  const float t = (m - 1) / (m + 1);
  const float t2 = t * t;
  const float atanh = t * (1 + (t2 * ((1.0F / 3) + (t2 * ((1.0F / 5) + (t2 * (1.0F / 7)))))));
  return (static_cast<float>(exponent) * std::numbers::ln2_v<float>)+(2 * atanh);
}

// Taylor's series, for |x| <= pi / 2.
float series_sin(float x) {
  const float x2 = x * x;
  float sum = 1;
  for (const float step : {1.0F / 110, 1.0F / 72, 1.0F / 42, 1.0F / 20, 1.0F / 6})
    sum = 1 - (x2 * step * sum);
  return x * sum;
}

}  // namespace

RandomStream::RandomStream(Index seed, std::string_view name)
    : key_(mix_bits(static_cast<std::uint64_t>(seed) + 1)) {
  for (const char letter : name) key_ = mix_bits(key_ + static_cast<unsigned char>(letter));
}

SHARDIFF_VECTORISED void RandomStream::uniform(Index begin, Index count, float* out) const {
  for (Index i = 0; i < count; ++i) {
    out[i] = static_cast<float>(static_cast<std::int32_t>(bits(begin + i) >> 40U)) * 0x1p-24F;
  }
}

// Box and Muller's method. The sine of half a turn is distributed as that of a whole one.
SHARDIFF_VECTORISED void RandomStream::normal(Index begin, Index count, float* out) const {
  for (Index i = 0; i < count; ++i) {
    const std::uint64_t word = bits(begin + i);
    const float above_zero =
        (static_cast<float>(static_cast<std::int32_t>(word >> 33U)) + 0.5F) * 0x1p-31F;
    const float angle = static_cast<float>(static_cast<std::int32_t>(word)) *
                        (std::numbers::pi_v<float> * 0x1p-32F);
    out[i] = std::sqrt(-2 * series_log(above_zero)) * series_sin(angle);
  }
}

}  // namespace shardiff
