#pragma once

#include <vector>

#include "shardiff/diagnose/score.hpp"

// The sums behind a Score, for one tile or for many.
namespace shardiff {

// One row's or column's share of the regression of the error e on the reference v.
struct Cluster {
  double ve = 0;
  double vv = 0;
  double ve_squared = 0;  // rows only
};

struct Tally {
  Region region;
  Index judged = 0;
  Index unjudged = 0;
  Index occupied = 0;
  Index excused = 0;
  Index beyond_bound = 0;
  double z2 = 0;
  double z4 = 0;
  Greatest max_z2;
  Greatest excused_peak;
  double variance = 0;
  double value_squared = 0;
  double systematic = 0;  // weighted variance that may have one sign throughout
  double most_inner = 0;
  double most_cast = 0;
  std::vector<Cluster> rows;
  std::vector<double> column_ve;
  std::vector<double> column_vv;
  std::vector<Index> outliers;  // flat indices
  std::vector<double> samples;  // of the reference, to count repeated values
};

[[nodiscard]] double max_sigma_limit(Index elements);
[[nodiscard]] Tally tally_tile(const Reference& reference, const Region& region, const Terms& terms,
                               const Claim& claim, const ScoreOptions& options);

}  // namespace shardiff
