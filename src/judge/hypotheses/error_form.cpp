// Whether an error has the form of rounding: spread over the tensor, with no pattern.
#include <algorithm>
#include <cmath>

#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// The share of a matrix's energy that lies in its first singular value, by power iteration.
double leading_share(const std::vector<double>& matrix, Index rows, Index cols) {
  // It starts from the row with the most energy, which is never zero.
  Index start = 0;
  const auto energy_of = [&](Index row) {
    return dot(&matrix[row * cols], &matrix[row * cols], cols);
  };
  for (Index row = 1; row < rows; ++row) start = energy_of(row) > energy_of(start) ? row : start;
  std::vector<double> right(&matrix[start * cols], &matrix[start * cols] + cols);
  double energy = 0;
  for (int iteration = 0; iteration < 20; ++iteration) {
    const double length = std::sqrt(dot(right.data(), right.data(), cols));
    std::vector<double> next(cols);
    energy = 0;
    for (Index i = 0; i < rows; ++i) {
      const double along = dot(&matrix[i * cols], right.data(), cols) / length;
      energy += square(along);
      for (Index j = 0; j < cols; ++j) next[j] += along * matrix[(i * cols) + j];
    }
    right = std::move(next);
  }
  return energy / dot(matrix.data(), matrix.data(), rows * cols);
}

// Each missing or wrong term adds one outer product to the error.
bool error_has_low_rank(const Suspect& suspect, const Score& score) {
  const Index rows = std::min<Index>(suspect.reference.rows(), 64);
  const Index cols = std::min<Index>(suspect.reference.cols(), 128);
  // Where values repeat, even rounding errors do.
  const bool repeats = score.independent < static_cast<double>(score.judged) * kFewestDistinctShare;
  if (!suspect.reference.product || std::min(rows, cols) < kRowsThatShowSpread || repeats)
    return false;
  // Around the worst element, where a fault in a few rows or columns would be.
  const Index worst = std::max<Index>(suspect.failed.max.at, 0);
  const Index width = suspect.reference.cols();
  const Region window{{std::min(worst / width, suspect.reference.rows() - rows), rows},
                      {std::min(worst % width, width - cols), cols}};
  Terms terms = suspect.problem.reference(suspect.role.name, suspect.assumed).tile(window);
  auto error = read_region(suspect.held.tensor(), window);
  for (Index i = 0; i < window.size(); ++i) {
    const double size = terms.sum_size(i) + 1e-300;
    error[i] = (error[i] - terms.value[i]) / size;
    terms.value[i] /= size;
  }
  // A narrow sum of terms with one sign stalls, and so errs in proportion to its value.
  const double slope = dot(error.data(), terms.value.data(), window.size()) /
                       dot(terms.value.data(), terms.value.data(), window.size());
  for (Index i = 0; i < window.size(); ++i) error[i] -= slope * terms.value[i];
  const double by_chance = square((1 / std::sqrt(static_cast<double>(rows))) +
                                  (1 / std::sqrt(static_cast<double>(cols))));
  return leading_share(error, rows, cols) > std::min(kLowRankOverChance * by_chance, kLowRankShare);
}

}  // namespace

bool looks_like_rounding(const Suspect& suspect, const Score& score) {
  return score.kurtosis <= kMostKurtosis && score.max.value <= kMostPeakOverRms * score.dense_rms &&
         !error_has_low_rank(suspect, score);
}

}  // namespace shardiff
