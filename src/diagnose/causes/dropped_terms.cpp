// A GEMM that leaves out terms has errors as spread out as noise, so they need tests of their own.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "shardiff/diagnose/hypotheses.hpp"
#include "shardiff/diagnose/suspect.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// The share of a matrix's energy that lies in its first singular value, by power iteration.
double leading_share(const std::vector<double>& matrix, Index rows, Index cols) {
  std::vector<double> right(matrix.begin(), matrix.begin() + cols);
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
  const bool repeats = score.independent < static_cast<double>(score.judged) / 4;
  if (!suspect.reference.product || std::min(rows, cols) < 8 || repeats) return false;
  const Region corner{{0, rows}, {0, cols}};
  Terms terms = suspect.problem.reference(suspect.role.name, suspect.assumed).tile(corner);
  auto error = read_region(suspect.held.tensor(), corner);
  for (Index i = 0; i < corner.size(); ++i) {
    const double size = std::sqrt(terms.squares[i] + square(terms.value[i])) + 1e-300;
    error[i] = (error[i] - terms.value[i]) / size;
    terms.value[i] /= size;
  }
  // A narrow sum of terms with one sign stalls, and so errs in proportion to its value.
  const double slope = dot(error.data(), terms.value.data(), corner.size()) /
                       dot(terms.value.data(), terms.value.data(), corner.size());
  for (Index i = 0; i < corner.size(); ++i) error[i] -= slope * terms.value[i];
  const double by_chance = square((1 / std::sqrt(static_cast<double>(rows))) +
                                  (1 / std::sqrt(static_cast<double>(cols))));
  return leading_share(error, rows, cols) > std::min(3 * by_chance, 0.85);
}

// The problem with zeros in the last `count` terms before each of `ends`.
Problem without_last_terms(const Suspect& suspect, const std::vector<Index>& ends, Index count) {
  TensorMap operands = suspect.problem.operands;
  const std::string& name = suspect.role.needs.front();
  const int dim = suspect.role.name == "output" ? 1 : 0;
  const Tensor matrix = operands.at(name).as_matrix();
  std::vector<Tensor> parts;
  Index begin = 0;
  for (const Index end : ends) {
    const Index kept = std::max<Index>(end - begin - count, 0);
    parts.push_back(padded(slice(matrix, dim, {begin, kept}), dim, end - begin));
    begin = end;
  }
  operands[name] = concatenate(parts, dim).reshaped(operands.at(name).shape());
  return suspect.problem.with(operands);
}

}  // namespace

bool looks_like_rounding(const Suspect& suspect, const Score& score) {
  return score.kurtosis <= 25 && score.max.value <= 16 * score.dense_rms &&
         !error_has_low_rank(suspect, score);
}

std::optional<Explanation> dropped_terms(const Suspect& suspect) {
  if (!suspect.reference.product) return std::nullopt;
  std::vector<std::vector<Index>> forms{{suspect.reference.length}};
  const auto& rank_ends = suspect.assumed.rank_ends;
  if (!rank_ends.empty() && rank_ends.back() == suspect.reference.length)
    forms.push_back(rank_ends);
  for (const auto& ends : forms) {
    // A few terms, a whole tile, or what is left over from whole tiles.
    std::set<Index> counts{1, 2, 3, 4};
    for (Index tile = 8; tile <= 256; tile *= 2) counts.insert({tile, ends.front() % tile});
    for (const Index count : counts) {
      if (count == 0 || count >= ends.front()) continue;
      if (const auto score =
              suspect.fits_leniently(suspect.whole(without_last_terms(suspect, ends, count)))) {
        return Explanation{
            std::nullopt, *score,
            fmt::format("it matches a sum without the last {} of k{}", counted(count, "term"),
                        ends.size() > 1 ? " on each rank" : "")};
      }
    }
  }
  return std::nullopt;
}

}  // namespace shardiff
