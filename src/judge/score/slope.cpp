// The test for a scale error, which can be far smaller than one rounding.
#include <algorithm>
#include <cmath>

#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"
#include "tally.hpp"

namespace shardiff {
namespace {

// The standard deviation of the rows' slopes, beyond what their elements' noise gives them.
double spread_among_rows(const Tally& total, double slope, double vv) {
  double excess = 0;
  double excess_variance = 0;
  for (const Cluster& row : total.rows) {
    if (row.vv == 0 || total.rows.size() == 1) continue;
    excess += (square(row.ve - (slope * row.vv)) - row.ve_squared) / row.vv;
    excess_variance += 2 * square(row.ve_squared / row.vv);
  }
  // By chance alone the excess is positive half of the time, which would make the limit erratic.
  return std::sqrt(std::max(0.0, (excess - (2 * std::sqrt(excess_variance))) / vv));
}

// A scale error f raises the standard error itself. It moves an element by a step of up to 2u with
// a chance of f / 2u, which is a variance of up to 2 u f, and a large one adds f^2. So this solves
// f = bias + kPowerErrors * sqrt(error^2 + (2 u f + f^2) * concentration).
double least_scale_found(double bias, double error, double unit, double concentration) {
  const double k2 = square(kPowerErrors);
  const double a = 1 - (k2 * concentration);
  const double b = bias + (k2 * concentration * unit);
  const double c = square(bias) - (k2 * square(error));
  return a > 0 ? (b + std::sqrt(std::max(0.0, square(b) - (a * c)))) / a : HUGE_VAL;
}

}  // namespace

SlopeTest test_slope(const Tally& total, const Reference& reference, const Subject& subject,
                     double independent, double shared_roundings) {
  const Arithmetic& arithmetic = subject.arithmetic;
  Cluster all;
  for (const Cluster& row : total.rows)
    all = {all.ve + row.ve, all.vv + row.vv, all.ve_squared + row.ve_squared};
  if (!(all.vv > 0) || !std::isfinite(all.ve) || !std::isfinite(all.vv)) return {};
  SlopeTest test{.slope = all.ve / all.vv};
  if (!arithmetic.test_slope || independent < kFewestForSlope) return test;

  double by_row = 0;
  for (const Cluster& row : total.rows) by_row += square(row.ve - (test.slope * row.vv));
  double by_column = 0;
  for (std::size_t j = 0; j < total.column_ve.size(); ++j)
    by_column += square(total.column_ve[j] - (test.slope * total.column_vv[j]));
  const double repeats = static_cast<double>(total.judged) / independent;

  const double modelled = kModelledShare * all.vv;
  const double error =
      std::sqrt(std::max({by_row, by_column, repeats * std::max(all.ve_squared, modelled)})) /
      all.vv;

  const double unit = std::max(unit_roundoff(arithmetic.compute), arithmetic.wide_unit);
  const double drift = kDriftSigmas * std::sqrt(total.systematic / all.vv);
  const double bias =
      spread_among_rows(total, test.slope, all.vv) + drift + (shared_roundings * unit) +
      (kOperandUnitsInSlope * arithmetic.operand_unit) + arithmetic.slope_bias +
      (static_cast<double>(arithmetic.roundings) * square(unit_roundoff(arithmetic.partial))) +
      (2 * arithmetic.accumulator_variance);
  test.limit = (kStandardErrors * error) + bias;

  // A replayed sum can double the drift, and a truncating one adds its own.
  const Arithmetic most = subject.allowances ? subject.allowances->anywhere : arithmetic;
  const double truncated = kDriftSigmas * most.truncation * static_cast<double>(reference.length) /
                           4 * std::sqrt(total.running / all.vv);
  // The spread of a few rows is itself noisy, and so is larger in another run.
  const double chance_spread = total.rows.size() > 1 ? 2 * error : 0;
  test.finds = least_scale_found(
      bias + (((2 * reference.measured_growth) - 1) * drift) + truncated +
          (kOperandUnitsInSlope * most.operand_unit) + chance_spread + std::abs(test.slope),
      error, unit_roundoff(arithmetic.result), repeats * total.vv_squared / square(all.vv));
  // A row with one statistic may hold as few as 1 / 2u different values. The steps that f causes
  // then give the rows' slopes a spread of 2 u sqrt(f), which the limit takes for a bias.
  if (const double u = unit_roundoff(arithmetic.result); reference.row_statistic)
    test.finds = square(u + std::sqrt(square(u) + test.finds));
  return test;
}

}  // namespace shardiff
