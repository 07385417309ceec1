#pragma once

#include <vector>

#include "shardiff/judge/score.hpp"

// The sums behind a Score, for one tile or for many. With v the reference, e the result less the
// rounded reference, and z the error in sigmas, a row's weight w is 1 over its mean variance.
namespace shardiff {

// One row's share of the regression of e on v. The weighted least-squares slope is the sum of `ve`
// over the sum of `vv`, and with independent errors its variance is that of `ve_squared` over the
// square of the latter. Rows are kept apart because a row's errors need not be independent.
struct Cluster {
  double ve = 0;          // the sum of w v e
  double vv = 0;          // of w v^2
  double ve_squared = 0;  // of (w v e)^2
  double clearest = 0;    // the largest (v / sigma)^2
};

struct Tally {
  Region region;
  Index judged = 0;
  Index unjudged = 0;
  Index occupied = 0;  // the reference or the result is not zero
  Index inexact = 0;   // e is not zero
  Index excused = 0;
  Index beyond_bound = 0;
  double z2 = 0;  // the sum of z^2, for the rms error
  double z4 = 0;  // of z^4, for the kurtosis: whether a few elements carry the error
  Greatest max_z2;
  Greatest excused_peak;
  double variance = 0;
  double value_squared = 0;
  double vv_squared = 0;  // the sum of (w v^2)^2
  double running = 0;     // of w times the square of a partial sum
  double systematic = 0;  // of w times the variance that may have one sign throughout
  double most_variance = 0;
  double most_inner = 0;
  double most_cast = 0;
  double most_accumulation = 0;
  bool rounded_again = false;  // some error is more than one rounding leaves
  std::vector<Cluster> rows;
  std::vector<double> column_ve;
  std::vector<double> column_vv;
  std::vector<Index> outliers;  // flat indices
};

[[nodiscard]] double max_sigma_limit(Index elements);

// `part` lies within `tile`, whose terms these are.
[[nodiscard]] Tally tally_part(const Reference& reference, const Region& tile, const Terms& terms,
                               const Region& part, const Subject& subject,
                               const ScoreOptions& options);

// An upper bound on how many times an element's sigma grows from one arithmetic to the other.
[[nodiscard]] double sigma_growth(const Reference& reference, const Arithmetic& from,
                                  const Arithmetic& to);

// The slope, the largest that chance and correct arithmetic can give it, and the least scale
// error that this test would find. `shared_roundings` are those of a factor on every element.
struct SlopeTest {
  double slope = 0;
  double limit = HUGE_VAL;
  double finds = HUGE_VAL;
};
[[nodiscard]] SlopeTest test_slope(const Tally& total, const Reference& reference,
                                   const Subject& subject, double independent,
                                   double shared_roundings);

}  // namespace shardiff
