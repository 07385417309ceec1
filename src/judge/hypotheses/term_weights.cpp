#include "shardiff/judge/term_weights.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "shardiff/backend/cpu/openblas.hpp"
#include "shardiff/judge/reference.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// The inverse takes the cube of this many steps.
constexpr Index kMostFittedTerms = 1024;

// Gauss-Jordan elimination in place. A Gram matrix needs no pivoting: each pivot is what its term
// has beyond the earlier ones. False if some term has next to nothing.
bool invert(std::vector<double>& gram, Index size) {
  std::vector<double> lengths(size);
  for (Index k = 0; k < size; ++k) lengths[k] = gram[(k * size) + k];
  for (Index k = 0; k < size; ++k) {
    double* pivot_row = &gram[k * size];
    const double pivot = std::exchange(pivot_row[k], 1.0);
    if (!(pivot > kLeastOwnShare * lengths[k])) return false;
    for (Index j = 0; j < size; ++j) pivot_row[j] /= pivot;
    for (Index i = 0; i < size; ++i) {
      if (i == k) continue;
      const double factor = std::exchange(gram[(i * size) + k], 0.0);
      for (Index j = 0; j < size; ++j) gram[(i * size) + j] -= factor * pivot_row[j];
    }
  }
  return true;
}

}  // namespace

std::optional<TermWeights> fit_term_weights(const Tensor& stack, Index divisor,
                                            const Tensor& result, Range elements) {
  const Index count = stack.extent(0);
  const Index n = std::min(elements.size, std::max<Index>(8192, kFewestToFit * count));
  if (count > kMostFittedTerms || n < kFewestToFit * count) return std::nullopt;
  auto terms = read_region(stack.reshaped({count, stride_of(stack.shape(), 0)}),
                           {{0, count}, {elements.begin, n}});
  auto error = read_region(result.flattened(), {{0, 1}, {elements.begin, n}});
  // Real values differ by orders of magnitude, so each element counts by its own size.
  Index occupied = 0;
  for (Index i = 0; i < n; ++i) {
    error[i] *= static_cast<double>(divisor);
    double squares = 0;
    for (Index term = 0; term < count; ++term) {
      error[i] -= terms[(term * n) + i];
      squares += square(terms[(term * n) + i]);
    }
    const double weight = squares > 0 ? 1 / std::sqrt(squares) : 0;
    occupied += squares > 0 ? 1 : 0;
    error[i] *= weight;
    for (Index term = 0; term < count; ++term) terms[(term * n) + i] *= weight;
  }
  std::vector<double> inverse(count * count);
  {
    const ScopedBlasSetting single_threaded({current_blas_setting().core, 1});
    blas_multiply({count, count, n, false, true}, terms.data(), terms.data(), inverse.data());
  }
  TermWeights fit{.plain_misfit = dot(error.data(), error.data(), n)};
  if (occupied < kFewestToFit * count || !std::isfinite(fit.plain_misfit) ||
      !invert(inverse, count))
    return std::nullopt;

  std::vector<double> along(count);
  for (Index term = 0; term < count; ++term) along[term] = dot(&terms[term * n], error.data(), n);
  for (Index term = 0; term < count; ++term) {
    const double excess = dot(&inverse[term * count], along.data(), count);
    fit.weights.push_back(1 + excess);
    for (Index i = 0; i < n; ++i) error[i] -= excess * terms[(term * n) + i];
  }
  fit.misfit = dot(error.data(), error.data(), n);
  const double variance = fit.misfit / static_cast<double>(occupied - count);
  for (Index term = 0; term < count; ++term)
    fit.errors.push_back(std::sqrt(variance * inverse[(term * count) + term]));
  return fit;
}

}  // namespace shardiff
