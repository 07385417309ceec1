#include "pattern.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "shardiff/diff/gap.hpp"
#include "shardiff/judge/few_roundings.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// Sums over a region, with e the expected values and d the actual ones less those.
struct RegionSums {
  double n = 0;
  double ee = 0;
  double e4 = 0;
  double ed = 0;
  double dd = 0;
  double d = 0;

  static RegionSums of(double value, double difference) {
    return {1,         square(value), square(square(value)), value * difference, square(difference),
            difference};
  }
  RegionSums& operator+=(const RegionSums& other) {
    return *this = {n + other.n,   ee + other.ee, e4 + other.e4,
                    ed + other.ed, dd + other.dd, d + other.d};
  }
  [[nodiscard]] double slope() const { return ee > 0 ? ed / ee : 0; }
  [[nodiscard]] double beside_slope() const { return std::max(0.0, dd - (slope() * ed)); }
  [[nodiscard]] double beside_shift() const { return std::max(0.0, dd - (square(d) / n)); }
};

class PatternSearch {
 public:
  PatternSearch(const Tensor& expected, const Tensor& actual, const Shards& shards, double smallest)
      : dtype_(coarser(expected.dtype(), actual.dtype())),
        smallest_(smallest),
        rows_(expected.rows() <= kMostRegions ? expected.rows() : 0),
        cols_(expected.rows() > 1 && expected.cols() <= kMostRegions ? expected.cols() : 0),
        shards_(shards.ranges.size()) {
    const Index cols = expected.cols();
    const Index step = shards.ranges.empty() ? 1 : stride_of(expected.shape(), shards.dim);
    std::vector<std::size_t> shard_at;
    for (std::size_t shard = 0; shard < shards.ranges.size(); ++shard)
      shard_at.insert(shard_at.end(), shards.ranges[shard].size, shard);
    constexpr Index kRun = 4096;
    std::vector<double> e(kRun);
    std::vector<double> a(kRun);
    for (Index begin = 0; begin < expected.size(); begin += kRun) {
      const Index count = std::min(kRun, expected.size() - begin);
      expected.read(begin, count, e.data());
      actual.read(begin, count, a.data());
      for (Index i = 0; i < count; ++i) {
        if (!std::isfinite(e[i] + a[i])) continue;
        const Index at = begin + i;
        const RegionSums element = RegionSums::of(e[i], a[i] - e[i]);
        whole_ += element;
        if (!rows_.empty()) rows_[at / cols] += element;
        if (!cols_.empty()) cols_[at % cols] += element;
        if (!shards_.empty()) shards_[shard_at[at / step % std::ssize(shard_at)]] += element;
      }
    }
  }

  [[nodiscard]] std::optional<Finding> find(const Shards& shards) const {
    // One factor may have been rounded for all of a tensor. In a part of it, the two sides may have
    // rounded theirs apart, which is twice as far.
    const double unit = shared_unit(dtype_);
    if (auto found = in_regions({whole_}, std::ssize(rows_) < kFewTokens ? 2 * unit : unit,
                                [](Index) { return ""; }))
      return found;
    auto found = in_regions(shards_, 2 * unit,
                            [&](Index i) { return fmt::format("on rank {} ", shards.ranks[i]); });
    if (!found)
      found = in_regions(rows_, 2 * unit, [](Index i) { return fmt::format("in row {} ", i); });
    if (!found)
      found = in_regions(cols_, 2 * unit, [](Index i) { return fmt::format("in column {} ", i); });
    return found;
  }

 private:
  static constexpr Index kMostRegions = Index{1} << 20;

  // The median of a figure over the regions, which one faulty region does not move.
  static double typical(const std::vector<RegionSums>& regions, const auto& figure) {
    std::vector<double> figures;
    for (const auto& region : regions) {
      if (region.ee > 0) figures.push_back(figure(region));
    }
    if (figures.empty()) return 0;
    const auto middle = figures.begin() + ((std::ssize(figures) - 1) / 2);
    std::ranges::nth_element(figures, middle);
    return *middle;
  }

  [[nodiscard]] std::optional<Finding> in_regions(const std::vector<RegionSums>& regions,
                                                  double least, const auto& place) const {
    // Each element's noise has a part that follows its size, and a part that does not.
    const double relative = std::max(
        unit_roundoff(dtype_),
        typical(regions, [](const RegionSums& r) { return std::sqrt(r.beside_slope() / r.ee); }));
    const double absolute =
        typical(regions, [](const RegionSums& r) { return r.beside_slope() / r.n; });
    // Where the regions all have factors of their own, as rows do after a softmax, one must stand
    // out.
    const double spread =
        std::ssize(regions) < kRowsThatShowSpread
            ? 0
            : kDeviationOverMedian *
                  typical(regions, [](const RegionSums& r) { return std::abs(r.slope()); });
    for (Index i = 0; i < std::ssize(regions); ++i) {
      const RegionSums& r = regions[i];
      if (r.n < kFewestToFit || r.ee == 0) continue;
      const double noise = std::max({absolute, r.beside_slope() / r.n,
                                     square(smallest_normal(dtype_) * unit_roundoff(dtype_))});
      const double error = std::sqrt((square(relative) * r.e4) + (noise * r.ee)) / r.ee;
      // Noise in the expected values shrinks the fitted factor by its own share of their squares.
      const double limit = std::max(least, smallest_) +
                           (kStandardErrors * std::max(error, spread)) + (r.beside_slope() / r.ee);
      const double scatter = square(few_roundings(dtype_)) * r.ee;
      if (std::abs(r.slope()) > limit && r.beside_slope() <= scatter)
        return scaled_finding(place(i), 1 + r.slope());
      const double shift = r.d / r.n;
      const double shift_limit = (std::max(least, smallest_) / 2 * std::sqrt(r.ee / r.n)) +
                                 (kStandardErrors * std::sqrt(r.beside_shift()) / r.n);
      if (r.n >= kFewestForSlope && std::abs(shift) > shift_limit &&
          r.beside_shift() <= std::min(scatter, r.beside_slope()))
        return shifted_finding(place(i), shift);
    }
    return std::nullopt;
  }

  static Finding scaled_finding(const std::string& place, double factor) {
    if (std::abs(factor) < kZeroFactor) {
      return {Cause::inputs_differ,
              place + "it is all zeros",
              {{"factor", 0}},
              "Check that this part is loaded or computed at all, and any mask or scale that could "
              "round it to zero."};
    }
    return {
        Cause::inputs_differ,
        fmt::format("{}it is the unsharded one times {}", place, factor_text(factor)),
        {{"factor", factor}},
        "Look before this layer for a scale that one side applies and the other does not: a mean "
        "for a sum, a loss scale, or an fp8 scale."};
  }

  static Finding shifted_finding(const std::string& place, double shift) {
    return {Cause::inputs_differ,
            fmt::format("{}it is the unsharded one plus {:.3g}", place, shift),
            {{"shift", shift}},
            "Look before this layer for a mean or an offset that one side adds and the other "
            "does not."};
  }

  DType dtype_;
  double smallest_;
  RegionSums whole_;
  std::vector<RegionSums> rows_;
  std::vector<RegionSums> cols_;
  std::vector<RegionSums> shards_;
};

}  // namespace

std::optional<Finding> systematic_difference(const Tensor& expected, const Tensor& actual,
                                             const Shards& shards, double smallest) {
  return PatternSearch(expected, actual, shards, smallest).find(shards);
}

}  // namespace shardiff
