#include "weights.hpp"

#include <cmath>

#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {

// Modified Gram-Schmidt, with the result as a last column.
std::optional<std::vector<double>> exact_weights(std::vector<std::vector<double>> terms,
                                                 std::vector<double> result, double tolerance) {
  const Index count = std::ssize(terms);
  const Index length = std::ssize(result);
  if (count == 0 || length < count + kSpareEquations) return std::nullopt;
  const auto product = [&](const auto& a, const auto& b) {
    return dot(a.data(), b.data(), length);
  };
  terms.push_back(std::move(result));
  std::vector<std::vector<double>> shares(count, std::vector<double>(count + 1));
  for (Index i = 0; i <= count; ++i) {
    const double before = product(terms[i], terms[i]);
    for (Index j = 0; j < i; ++j) {
      shares[j][i] = product(terms[j], terms[i]) / product(terms[j], terms[j]);
      for (Index at = 0; at < length; ++at) terms[i][at] -= shares[j][i] * terms[j][at];
    }
    const double left = product(terms[i], terms[i]);
    if (!(i < count ? left > square(kLargestTwinNoise) * before : left <= square(tolerance)))
      return std::nullopt;
  }
  std::vector<double> weights(count);
  for (Index i = count - 1; i >= 0; --i) {
    weights[i] = shares[i][count];
    for (Index j = i + 1; j < count; ++j) weights[i] -= shares[i][j] * weights[j];
  }
  return weights;
}

}  // namespace shardiff
