// The squares only size the noise, and cannot cancel. So fp32 will do, at twice the speed.
#include "sums_of_squares.hpp"

#include <algorithm>
#include <cmath>
#include <optional>

#include "shardiff/numeric/compiler.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

struct ScaledSquares {
  std::vector<float> values;
  double scale;  // a power of two, which they are to be multiplied by
};

// Scaled to lie between 2^-60 and 2^56, so that their products and a sum of 2^15 of those are
// normal fp32 numbers. Nothing if the values are further apart, or not finite.
SHARDIFF_VECTORISED std::optional<ScaledSquares> squares_in_fp32(const std::vector<double>& block) {
  const double largest = largest_magnitude(block.data(), std::ssize(block));
  if (!(largest > 0x1p-200 && largest < 0x1p200)) return std::nullopt;
  const double up = std::ldexp(1.0, 27 - std::ilogb(largest));
  ScaledSquares squares{std::vector<float>(block.size()), 1 / square(up)};
  Index too_small = 0;
  for (std::size_t i = 0; i < block.size(); ++i) {
    const double size = std::abs(block[i]) * up;
    too_small += static_cast<Index>(size < 0x1p-30) - static_cast<Index>(size == 0);
    squares.values[i] = static_cast<float>(square(size));
  }
  return too_small == 0 ? std::optional(std::move(squares)) : std::nullopt;
}

SHARDIFF_VECTORISED void add_scaled(const std::vector<float>& terms, double scale,
                                    std::vector<double>& sums) {
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += scale * double{terms[i]};
}

SHARDIFF_VECTORISED void square_all(std::vector<double>& values) {
  for (double& value : values) value *= value;
}

}  // namespace

void add_squared_terms(const BlasProduct& product, std::vector<double>& left,
                       std::vector<double>& right, std::vector<double>& sums) {
  BlasProduct own = product;
  // A small product does not repay the conversions.
  const bool large = std::min({product.m, product.n, product.k}) >= 128 && product.k <= 1024;
  const auto a = large ? squares_in_fp32(left) : std::nullopt;
  const auto b = a ? squares_in_fp32(right) : std::nullopt;
  own.accumulate = !b;
  if (a && b) {
    std::vector<float> narrow(sums.size());
    blas_multiply(own, a->values.data(), b->values.data(), narrow.data());
    add_scaled(narrow, a->scale * b->scale, sums);
    return;
  }
  square_all(left);
  square_all(right);
  blas_multiply(own, left.data(), right.data(), sums.data());
}

}  // namespace shardiff
