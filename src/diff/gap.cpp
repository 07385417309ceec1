#include "shardiff/diff/gap.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "shardiff/numeric/parallel.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

constexpr Index kGapBlock = 1024;

// In a partial Gap the two rms fields and the factor still hold plain sums.
SHARDIFF_VECTORISED void add_to_gap(double* e, double* d, Index count, double rtol, double floor,
                                    Gap& gap) {
  if (!std::isfinite(largest_magnitude(e, count) + largest_magnitude(d, count))) {
    for (Index i = 0; i < count; ++i) {
      gap.non_finite += std::isfinite(e[i]) != std::isfinite(d[i]) ? 1 : 0;
      if (!std::isfinite(e[i]) || !std::isfinite(d[i])) e[i] = d[i] = 0;
    }
  }
  std::array<double, kGapBlock> relative;
  std::array<double, kGapBlock> excess;
  for (Index i = 0; i < count; ++i) {
    d[i] -= e[i];
    relative[i] = d[i] / std::max(std::abs(e[i]), floor);
    excess[i] = std::max(0.0, std::abs(d[i]) - (rtol * std::abs(e[i])));
  }
  gap.expected_rms += dot(e, e, count);
  gap.rms += dot(d, d, count);
  gap.factor += dot(e, d, count);
  gap.expected_max = std::max(gap.expected_max, largest_magnitude(e, count));
  gap.max = std::max(gap.max, largest_magnitude(d, count));
  gap.max_relative = std::max(gap.max_relative, largest_magnitude(relative.data(), count));
  gap.max_excess = std::max(gap.max_excess, largest_magnitude(excess.data(), count));
}

}  // namespace

Gap measure_gap(const Tensor& expected, const Tensor& actual, double rtol, double floor) {
  constexpr Index kRun = 8 * kGrain;
  Gap total{.factor = 0};
  std::vector<Gap> parts(ceil_div(expected.size(), kRun), total);
  parallel_runs(expected.size(), kRun, [&](Index begin, Index count) {
    std::array<double, kGapBlock> e;
    std::array<double, kGapBlock> a;
    for (Index at = begin; at < begin + count; at += kGapBlock) {
      const Index block = std::min(kGapBlock, begin + count - at);
      expected.read(at, block, e.data());
      actual.read(at, block, a.data());
      add_to_gap(e.data(), a.data(), block, rtol, floor, parts[begin / kRun]);
    }
  });
  for (const auto& part : parts) {
    total.non_finite += part.non_finite;
    for (const auto sum : {&Gap::expected_rms, &Gap::rms, &Gap::factor}) total.*sum += part.*sum;
    for (const auto most : {&Gap::expected_max, &Gap::max, &Gap::max_relative, &Gap::max_excess}) {
      total.*most = std::max(total.*most, part.*most);
    }
  }
  const auto elements = static_cast<double>(std::max<Index>(expected.size(), 1));
  total.factor = 1 + (total.expected_rms > 0 ? total.factor / total.expected_rms : 0);
  total.expected_rms = std::sqrt(total.expected_rms / elements);
  total.rms = std::sqrt(total.rms / elements);
  return total;
}

}  // namespace shardiff
