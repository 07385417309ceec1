#include "shardiff/judge/term_weights.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "shardiff/backend/cpu/least_squares.hpp"
#include "shardiff/judge/reference.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// The fit takes the cube of this many steps.
constexpr Index kMostFittedTerms = 1024;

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
  TermWeights fit{.plain_misfit = dot(error.data(), error.data(), n)};
  if (occupied < kFewestToFit * count || !std::isfinite(fit.plain_misfit)) return std::nullopt;
  const auto excess = least_squares(std::move(terms), error, kLeastOwnShare);
  if (!excess) return std::nullopt;
  fit.misfit = excess->misfit;
  const double variance = fit.misfit / static_cast<double>(occupied - count);
  for (Index term = 0; term < count; ++term) {
    fit.weights.push_back(1 + excess->weights[term]);
    fit.errors.push_back(std::sqrt(variance * excess->variances[term]));
  }
  return fit;
}

}  // namespace shardiff
