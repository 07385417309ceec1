#pragma once

#include <array>

#include "shardiff/numeric/dtype.hpp"
#include "shardiff/numeric/rounding.hpp"

// Reductions for the judgement. Their order is fixed, so they vectorise without changing bits.
namespace shardiff {

// Adds term(0) ... term(count - 1) in 16 interleaved lanes, then the lanes from first to last.
template <class Term>
double lane_sum(Index count, Term term) {
  constexpr Index kLanes = 16;
  std::array<double, kLanes> lanes{};
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) {
#pragma GCC unroll 1
    for (Index lane = 0; lane < kLanes; ++lane) lanes[lane] += term(i + lane);
  }
  double total = 0;
  for (const double lane : lanes) total += lane;
  for (; i < count; ++i) total += term(i);
  return total;
}

inline double dot(const double* a, const double* b, Index count) {
  return lane_sum(count, [=](Index i) { return a[i] * b[i]; });
}

inline double sum_of(const double* values, Index count) {
  return lane_sum(count, [=](Index i) { return values[i]; });
}

// The largest magnitude, where NaN beats infinity. Magnitudes order as their bit patterns do.
template <class Real>
Real largest_magnitude(const Real* values, Index count) {
  using Bits = std::conditional_t<sizeof(Real) == 8, std::uint64_t, std::uint32_t>;
  Bits most = 0;
  for (Index i = 0; i < count; ++i) {
    const Bits size = same_bits<Bits>(values[i]) & (~Bits{0} >> 1U);
    most = size > most ? size : most;
  }
  return same_bits<Real>(most);
}

constexpr double square(double value) { return value * value; }

}  // namespace shardiff
