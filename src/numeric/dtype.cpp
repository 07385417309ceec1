#include "shardiff/numeric/dtype.hpp"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <string>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {
namespace {

// In the order of DType.
constexpr std::array<Format, 19> kFormats{{
    {"fp64", 8, 52, -1022, DBL_MAX},
    {"fp32", 4, 23, -126, FLT_MAX},
    {"tf32", 4, 10, -126, 0x1.ffcp127},
    {"fp16", 2, 10, -14, 65504.0},
    {"bf16", 2, 7, -126, 0x1.fep127},
    {"e4m3", 1, 3, -6, 448.0},
    {"e5m2", 1, 2, -14, 57344.0},
    {"e4m3fnuz", 1, 3, -7, 240.0},
    {"e5m2fnuz", 1, 2, -15, 57344.0},
    {"e8m0", 1, 0, -127, 0x1p127},
    {"int8", 1, 0, 0, 127.0},
    {"int16", 2, 0, 0, 32767.0},
    {"int32", 4, 0, 0, 0x1p31 - 1},
    {"int64", 8, 0, 0, 0x1p63},
    {"uint8", 1, 0, 0, 255.0},
    {"uint16", 2, 0, 0, 65535.0},
    {"uint32", 4, 0, 0, 0x1p32 - 1},
    {"uint64", 8, 0, 0, 0x1p64},
    {"bool", 1, 0, 0, 1.0},
}};

constexpr std::array<std::pair<std::string_view, DType>, 12> kTorchSpellings{{
    {"float64", DType::fp64},
    {"double", DType::fp64},
    {"float32", DType::fp32},
    {"float", DType::fp32},
    {"tfloat32", DType::tf32},
    {"float16", DType::fp16},
    {"half", DType::fp16},
    {"bfloat16", DType::bf16},
    {"float8_e4m3fn", DType::e4m3},
    {"float8_e4m3", DType::e4m3},
    {"float8_e5m2", DType::e5m2},
    {"long", DType::int64},
}};

}  // namespace

const Format& format_of(DType dtype) { return kFormats[static_cast<std::size_t>(dtype)]; }

double unit_roundoff(DType dtype) { return std::ldexp(1.0, -format_of(dtype).fraction_bits - 1); }

double smallest_normal(DType dtype) { return std::ldexp(1.0, format_of(dtype).min_exponent); }

DType coarser(DType a, DType b) {
  return format_of(b).fraction_bits < format_of(a).fraction_bits ? b : a;
}

DType promote(DType a, DType b) {
  if (a == b) return a;
  if (is_float(a) != is_float(b)) return is_float(a) ? a : b;
  if (!is_float(a)) return DType::int64;
  if (bytes_of(a) != bytes_of(b)) return bytes_of(a) > bytes_of(b) ? a : b;
  return DType::fp32;
}

DType parse_dtype(std::string_view text) {
  std::string word = lower_case(trimmed(text));
  if (word.starts_with("torch.")) word.erase(0, word.find('.') + 1);
  for (std::size_t i = 0; i < kFormats.size(); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (kFormats[i].name == word && (dtype <= DType::e5m2 || !is_float(dtype))) return dtype;
  }
  for (const auto& [spelling, dtype] : kTorchSpellings) {
    if (spelling == word) return dtype;
  }
  throw InputError("unknown dtype '{}': use fp32, tf32, fp16, bf16, e4m3 or e5m2", text);
}

}  // namespace shardiff
