// A norm with wrong statistics has errors that pass for noise, but they are one number in each row.
#include <algorithm>

#include "shardiff/diagnose/hypotheses.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {

std::optional<Explanation> row_factors(const Suspect& suspect) {
  const Reference& reference = suspect.reference;
  const Index cols = reference.cols();
  if (!reference.row_statistic || suspect.role.name != "output" || cols < 16 ||
      suspect.failed.max.at < 0)
    return std::nullopt;

  // From the row with the worst error on.
  const Index first = suspect.failed.max.at / cols;
  const Region region{{first, std::min<Index>(reference.rows() - first, 16)}, {0, cols}};
  auto value = reference.tile(region).value;
  auto error = read_region(suspect.held.tensor(), region);
  const auto bias = suspect.problem.find("bias");
  const auto offsets = bias ? read_region(*bias, {{0, 1}, region.cols}) : std::vector<double>(cols);
  for (Index i = 0; i < region.size(); ++i) {
    error[i] -= value[i];
    value[i] -= offsets[i % cols];
  }

  double fitted = 0;  // the part of the squared error that lies along each row's values
  for (Index at = 0; at < region.size(); at += cols)
    fitted += square(dot(&error[at], &value[at], cols)) / dot(&value[at], &value[at], cols);
  if (!(fitted > 0.99 * dot(error.data(), error.data(), region.size()))) return std::nullopt;
  return Explanation{std::nullopt, suspect.failed,
                     "rows are right up to a factor each, so look at their statistics"};
}

}  // namespace shardiff
