#pragma once

#include <cstdint>
#include <cstring>

#include "shardiff/numeric/compiler.hpp"
#include "shardiff/numeric/dtype.hpp"

namespace shardiff {

// std::bit_cast for both host and device.
template <class To, class From>
SHARDIFF_HOST_DEVICE inline To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// A binary format narrower than fp32. Conversions round to nearest, ties to even, and have no
// branches, so loops over them vectorise. Without an infinity (e4m3), overflow gives NaN.
template <class Word, int ExponentBits, int FractionBits, bool HasInfinity = true>
struct Minifloat {
  using Storage = Word;
  static constexpr int kDropped = 23 - FractionBits;
  static constexpr int kSignShift = 31 - ExponentBits - FractionBits;
  static constexpr std::uint32_t kRebias = (128U - (1U << (ExponentBits - 1))) << 23U;
  static constexpr std::uint32_t kSmallestNormal = kRebias + (1U << 23U);
  static constexpr std::uint32_t kNan = (1U << (ExponentBits + FractionBits)) - 1;
  static constexpr std::uint32_t kOverflow =
      HasInfinity ? kNan >> FractionBits << FractionBits : kNan;

  SHARDIFF_HOST_DEVICE static Word encode(float value) {
    const auto bits = same_bits<std::uint32_t>(value);
    const std::uint32_t size = bits & 0x7fffffffU;
    const std::uint32_t odd = (size >> kDropped) & 1U;
    std::uint32_t code = (size - kRebias + (1U << (kDropped - 1)) - 1 + odd) >> kDropped;
    if constexpr (ExponentBits < 8) {
      // Adding this number leaves exactly a subnormal's bits at the bottom of the sum.
      constexpr std::uint32_t kAligner = kSmallestNormal + (std::uint32_t{kDropped} << 23U);
      const float aligned = same_bits<float>(size) + same_bits<float>(kAligner);
      code = size < kSmallestNormal ? same_bits<std::uint32_t>(aligned) - kAligner : code;
    }
    code = code > kOverflow ? kOverflow : code;
    code = size > 0x7f800000U ? kNan : code;
    return static_cast<Word>(code | ((bits & 0x80000000U) >> kSignShift));
  }

  SHARDIFF_HOST_DEVICE static float decode(Word word) {
    const std::uint32_t code = word & kNan;
    std::uint32_t size = (code << kDropped) + kRebias;
    if constexpr (ExponentBits < 8) {
      const float subnormal =
          same_bits<float>(size + (1U << 23U)) - same_bits<float>(kSmallestNormal);
      size = code < (1U << FractionBits) ? same_bits<std::uint32_t>(subnormal) : size;
      size = code >= kOverflow ? size | 0x7f800000U : size;
    }
    return same_bits<float>(size | ((std::uint32_t{word} << kSignShift) & 0x80000000U));
  }

  SHARDIFF_HOST_DEVICE static float round(float value) { return decode(encode(value)); }
};

using Tf32 = Minifloat<std::uint32_t, 8, 10>;
using Fp16 = Minifloat<std::uint16_t, 5, 10>;
using Bf16 = Minifloat<std::uint16_t, 8, 7>;
using E4m3 = Minifloat<std::uint8_t, 4, 3, false>;
using E5m2 = Minifloat<std::uint8_t, 5, 2>;

// AMD's 8-bit floats have no infinity and one zero. The code of minus zero is their only NaN.
template <int ExponentBits, int FractionBits>
struct Fnuz {
  using Storage = std::uint8_t;
  static constexpr std::uint32_t kNan = 0x80;
  static constexpr std::uint32_t kRebias = (127U - (1U << (ExponentBits - 1))) << 23U;
  static constexpr int kDropped = 23 - FractionBits;
  static constexpr std::uint32_t kSmallestNormal = kRebias + (1U << 23U);

  SHARDIFF_HOST_DEVICE static Storage encode(float value) {
    const auto bits = same_bits<std::uint32_t>(value);
    const std::uint32_t size = bits & 0x7fffffffU;
    constexpr std::uint32_t kAligner = kSmallestNormal + (std::uint32_t{kDropped} << 23U);
    const float aligned = same_bits<float>(size) + same_bits<float>(kAligner);
    const std::uint32_t code =
        size < kSmallestNormal
            ? same_bits<std::uint32_t>(aligned) - kAligner
            : (size - kRebias + (1U << (kDropped - 1)) - 1 + ((size >> kDropped) & 1U)) >> kDropped;
    if (code >= kNan) return kNan;
    return static_cast<Storage>(code == 0 ? 0 : code | ((bits >> 24U) & 0x80U));
  }

  SHARDIFF_HOST_DEVICE static float decode(Storage word) {
    const std::uint32_t code = word & 0x7fU;
    const std::uint32_t size = (code << kDropped) + kRebias;
    const float magnitude = code < (1U << FractionBits) ? same_bits<float>(size + (1U << 23U)) -
                                                              same_bits<float>(kSmallestNormal)
                                                        : same_bits<float>(size);
    if (word == kNan) return same_bits<float>(0x7fc00000U);
    return word > kNan ? -magnitude : magnitude;
  }

  SHARDIFF_HOST_DEVICE static float round(float value) { return decode(encode(value)); }
};

using E4m3Fnuz = Fnuz<4, 3>;
using E5m2Fnuz = Fnuz<5, 2>;

// A block's scale: the power of two 2^(code - 127), with no sign and no zero. 255 is NaN.
struct E8m0 {
  using Storage = std::uint8_t;
  static constexpr std::uint32_t kHalfway = 1U << 22U;  // as bits, also the value of code 0

  SHARDIFF_HOST_DEVICE static Storage encode(float value) {
    const std::uint32_t size = same_bits<std::uint32_t>(value) & 0x7fffffffU;
    const std::uint32_t code = size <= kHalfway ? 0 : (size + kHalfway) >> 23U;
    return static_cast<Storage>(code > 255 ? 255 : code);
  }
  SHARDIFF_HOST_DEVICE static float decode(Storage word) {
    const std::uint32_t bits = std::uint32_t{word} << 23U;
    return same_bits<float>(word == 0 || word == 255 ? bits | kHalfway : bits);
  }
  SHARDIFF_HOST_DEVICE static float round(float value) { return decode(encode(value)); }
};

// Rounds to one of the types that kernels store activations in; fp32 changes nothing.
SHARDIFF_HOST_DEVICE inline float round_activation(float value, DType dtype) {
  const float half = Fp16::round(value);
  const float brain = Bf16::round(value);
  value = dtype == DType::fp16 ? half : value;
  return dtype == DType::bf16 ? brain : value;
}

SHARDIFF_HOST_DEVICE inline float round_to(float value, DType dtype) {
  switch (dtype) {
    case DType::tf32:
      return Tf32::round(value);
    case DType::fp16:
      return Fp16::round(value);
    case DType::bf16:
      return Bf16::round(value);
    case DType::e4m3:
      return E4m3::round(value);
    case DType::e5m2:
      return E5m2::round(value);
    case DType::e4m3fnuz:
      return E4m3Fnuz::round(value);
    case DType::e5m2fnuz:
      return E5m2Fnuz::round(value);
    case DType::e8m0:
      return E8m0::round(value);
    default:
      return value;
  }
}

}  // namespace shardiff
