#include "rank_sums.hpp"

#include <algorithm>
#include <cmath>

#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

using RankPartials = std::vector<std::vector<double>>;

void add_rounded(std::vector<double>& total, const std::vector<double>& terms, DType dtype) {
  std::ranges::transform(total, terms, total.begin(), std::plus{});
  round_all(dtype, total.data(), std::ssize(total));
}

std::vector<double> ring_total(const RankPartials& partials, std::size_t first, DType dtype) {
  std::vector<double> total = partials[first];
  for (std::size_t step = 1; step < partials.size(); ++step)
    add_rounded(total, partials[(first + step) % partials.size()], dtype);
  return total;
}

std::vector<double> tree_total(RankPartials partials, DType dtype) {
  for (std::size_t reach = 1; reach < partials.size(); reach *= 2) {
    for (std::size_t i = 0; i + reach < partials.size(); i += 2 * reach)
      add_rounded(partials[i], partials[i + reach], dtype);
  }
  return partials.front();
}

// The slope of total - exact on exact, if it is more than chance.
double clear_slope(const std::vector<double>& total, const std::vector<double>& exact,
                   const std::vector<double>& weights) {
  const Index n = std::ssize(exact);
  const auto term = [&](Index i) { return weights[i] * exact[i] * (total[i] - exact[i]); };
  const double vv = lane_sum(n, [&](Index i) { return weights[i] * square(exact[i]); });
  const double slope = std::abs(lane_sum(n, term)) / vv;
  const double error = std::sqrt(lane_sum(n, [&](Index i) { return square(term(i)); })) / vv;
  return slope > kReplayedSlopeErrors * error ? (kReplayedSlopeMargin * slope) + (2 * error) : 0;
}

// By rank, and then by element. Nothing unless `rank_ends` cuts the whole sum into several parts.
RankPartials partials_of_ranks(const Reference& reference, const Region& region,
                               const std::vector<Index>& rank_ends) {
  if (!reference.running_sums || region.size() == 0 || rank_ends.size() < 2 ||
      rank_ends.back() != reference.length)
    return {};
  RankPartials partials = reference.running_sums(region, rank_ends);
  for (std::size_t rank = partials.size() - 1; rank > 0; --rank)
    std::ranges::transform(partials[rank], partials[rank - 1], partials[rank].begin(),
                           std::minus{});
  return partials;
}

}  // namespace

double slope_of_sums_across_ranks(const Reference& reference, const std::vector<Index>& rank_ends,
                                  DType dtype) {
  if (std::ssize(rank_ends) > kLongestLuckyChain) return 0;
  const Index rows = reference.rows();
  // A row's elements share their drift, so the sample is wide.
  const Index cols = std::min<Index>(reference.cols(), 4096 / std::clamp<Index>(rows, 1, 16));
  const Region region{{0, std::min(rows, 4096 / std::max<Index>(cols, 1))}, {0, cols}};
  RankPartials partials = partials_of_ranks(reference, region, rank_ends);
  if (partials.empty()) return 0;
  std::vector<double> exact(region.size());
  std::vector<double> weights(region.size());
  for (auto& partial : partials) {
    std::ranges::transform(exact, partial, exact.begin(), std::plus{});
    for (Index at = 0; at < region.size(); at += cols)
      weights[at] += dot(&partial[at], &partial[at], cols);
    round_all(dtype, partial.data(), region.size());
  }
  for (Index at = 0; at < region.size(); at += cols)
    std::fill_n(&weights[at], cols, weights[at] > 0 ? 1 / weights[at] : 0);
  double most = clear_slope(tree_total(partials, dtype), exact, weights);
  for (std::size_t first = 0; first < partials.size(); ++first)
    most = std::max(most, clear_slope(ring_total(partials, first, dtype), exact, weights));
  return most;
}

}  // namespace shardiff
