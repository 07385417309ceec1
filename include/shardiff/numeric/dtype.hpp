#pragma once

#include <cstdint>
#include <string_view>

namespace shardiff {

using Index = std::int64_t;

// tf32 is an arithmetic, not a storage type: tensors hold it as fp32.
enum class DType : std::uint8_t {
  fp64,
  fp32,
  tf32,
  fp16,
  bf16,
  e4m3,
  e5m2,
  e4m3fnuz,  // these three are only read from files
  e5m2fnuz,
  e8m0,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  boolean,
};

struct Format {
  std::string_view name;
  Index bytes;
  int fraction_bits;  // 0 for integers
  int min_exponent;   // of the smallest normal number
  double largest;
};

[[nodiscard]] const Format& format_of(DType dtype);
[[nodiscard]] inline std::string_view name_of(DType dtype) { return format_of(dtype).name; }
[[nodiscard]] inline Index bytes_of(DType dtype) { return format_of(dtype).bytes; }
[[nodiscard]] constexpr bool is_float(DType dtype) { return dtype <= DType::e8m0; }
[[nodiscard]] constexpr bool is_fp8(DType dtype) {
  return dtype >= DType::e4m3 && dtype <= DType::e8m0;
}
[[nodiscard]] constexpr bool is_16_bit(DType dtype) {
  return dtype == DType::fp16 || dtype == DType::bf16;
}
[[nodiscard]] constexpr DType storage_of(DType dtype) {
  return dtype == DType::tf32 ? DType::fp32 : dtype;
}

// The largest relative error of one rounding to nearest: 2^-24 for fp32.
[[nodiscard]] double unit_roundoff(DType dtype);
[[nodiscard]] double smallest_normal(DType dtype);

// The float type with fewer fraction bits.
[[nodiscard]] DType coarser(DType a, DType b);

// The type in which two tensors are compared, by PyTorch's promotion rules.
[[nodiscard]] DType promote(DType a, DType b);

// Takes shardiff's and PyTorch's spellings, in either case.
[[nodiscard]] DType parse_dtype(std::string_view text);

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

constexpr Index round_up(Index value, Index multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace shardiff
