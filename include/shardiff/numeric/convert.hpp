#pragma once

#include <cstddef>
#include <span>

#include "shardiff/numeric/dtype.hpp"

namespace shardiff {

// Stored elements need not be aligned: members of a zip file are not.
void widen(DType dtype, const std::byte* stored, Index count, float* out);
void widen(DType dtype, const std::byte* stored, Index count, double* out);

// For float types only. Rounds to nearest, ties to even.
void narrow(DType dtype, const float* values, Index count, std::byte* out);
void round_all(DType dtype, float* values, Index count);
void round_all(DType dtype, double* values, Index count);

// The three ways in which libraries and hardware turn fp32 into tf32.
enum class Ties : std::uint8_t { even, away, truncate };

struct Cast {
  DType dtype = DType::fp32;
  Ties ties = Ties::even;  // the others apply to tf32 only
};
void cast_all(Cast cast, float* values, Index count);

// One integer or bool element, exactly.
[[nodiscard]] long double exact_integer(DType dtype, const std::byte* stored);

}  // namespace shardiff
