// A norm with wrong statistics has errors that pass for noise, but they are one number in each row.
#include <fmt/format.h>

#include <algorithm>

#include "hypotheses.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// Each row's relative error, from the worst row on. Nothing unless those account for the error.
std::vector<double> fit_row_errors(const Suspect& suspect) {
  const Reference& reference = suspect.reference;
  const Index cols = reference.cols();
  const Index rows = std::min<Index>(reference.rows(), 64);
  const Region region{{std::min(suspect.failed.max.at / cols, reference.rows() - rows), rows},
                      {0, cols}};
  auto value = reference.tile(region).value;
  auto error = read_region(suspect.held.tensor(), region);
  const auto bias = suspect.problem.find("bias");
  const auto offsets = bias ? read_region(*bias, {{0, 1}, region.cols}) : std::vector<double>(cols);
  for (Index i = 0; i < region.size(); ++i) {
    error[i] -= value[i];
    value[i] -= offsets[i % cols];
  }

  std::vector<double> slopes;
  double fitted = 0;
  for (Index at = 0; at < region.size(); at += cols) {
    const double power = dot(&value[at], &value[at], cols);
    if (power == 0) continue;  // padding
    slopes.push_back(dot(&error[at], &value[at], cols) / power);
    fitted += square(slopes.back()) * power;
  }
  return fitted > kRowFactorsShare * dot(error.data(), error.data(), region.size())
             ? slopes
             : std::vector<double>{};
}

// Roundings of a statistic err either way, in every row, by a small share of one unit.
bool scatter_as_roundings(const std::vector<double>& slopes, DType dtype) {
  const Index rows = std::ssize(slopes);
  const double rms = std::sqrt(dot(slopes.data(), slopes.data(), rows) / static_cast<double>(rows));
  const Index above =
      std::ranges::count_if(slopes, [&](double slope) { return slope > rms * kClearRowFactor; });
  const Index below =
      std::ranges::count_if(slopes, [&](double slope) { return slope < -rms * kClearRowFactor; });
  return rows >= kEnoughToAverage && kRowsPerSign * std::min(above, below) >= rows &&
         largest_magnitude(slopes.data(), rows) < kRowFactorPeak * rms &&
         rms > kLeastRowFactor * unit_roundoff(dtype) &&
         rms < kMostRowFactor * unit_roundoff(dtype);
}

}  // namespace

std::optional<Diagnosis> row_factors(const Suspect& suspect) {
  if (!suspect.reference.row_statistic || suspect.role.name != "output" ||
      suspect.reference.cols() < kFewestToSearch || suspect.failed.max.at < 0)
    return std::nullopt;
  const auto slopes = fit_row_errors(suspect);
  if (slopes.empty()) return std::nullopt;

  for (const DType dtype : {DType::fp16, DType::bf16}) {
    if (suspect.side.compute_dtype() != DType::fp32 || !scatter_as_roundings(slopes, dtype))
      continue;
    Arithmetic arithmetic = suspect.lenient;
    arithmetic.operand_unit = unit_roundoff(dtype);
    const Cause cause = suspect.split.axis == "width" ? Cause::low_precision_reduction
                                                      : Cause::low_precision_accumulation;
    const Finding finding = precision_finding(
        cause,
        fmt::format(
            "each row is off by a small factor of its own, as when its statistics are summed in {}",
            name_of(dtype)),
        dtype);
    if (auto found = allowed(suspect.fits(suspect.whole(suspect.reference), arithmetic), finding))
      return found;
  }
  return Diagnosis{
      .score = suspect.failed,
      .observation = "rows are right up to a factor each, so look at their statistics"};
}

std::optional<Diagnosis> follows_narrow_statistics(const Suspect& suspect) {
  const auto known = std::ranges::find_if(suspect.known, [](Cause cause) {
    return cause == Cause::low_precision_reduction || cause == Cause::low_precision_accumulation;
  });
  if (known == suspect.known.end() || suspect.role.name == "grad_bias" ||
      suspect.side.compute_dtype() != DType::fp32)
    return std::nullopt;
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    Arithmetic arithmetic = suspect.lenient;
    arithmetic.operand_unit = unit_roundoff(dtype);
    const auto score = fits_as_noise(suspect, suspect.reference, arithmetic, 0);
    if (score && is_mostly_scatter(*score))
      return allowed(
          score,
          precision_finding(
              *known, "its error follows from the rounded mean and variance that the output shows",
              dtype));
  }
  return std::nullopt;
}

}  // namespace shardiff
