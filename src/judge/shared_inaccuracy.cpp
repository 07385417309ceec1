#include "shared_inaccuracy.hpp"

#include <algorithm>
#include <cmath>

#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

bool has_verdict(const Diagnosis& diagnosis, Verdict verdict) {
  return diagnosis.finding && verdict_of(diagnosis.finding->cause) == verdict;
}

// A kernel whose error lies near the limit can pass on one side and fail on the other.
bool lose_precision_alike(const Diagnosis& first, const Diagnosis& second) {
  const auto strict_rms = [](const Diagnosis& o) { return o.strict.value_or(o.score).rms; };
  const auto [less, more] = std::minmax({strict_rms(first), strict_rms(second)});
  const auto loses_or_passes = [](const Diagnosis& o) {
    return !o.faulty() || has_verdict(o, Verdict::precision_loss);
  };
  if (!loses_or_passes(first) || !loses_or_passes(second) || !(more < 2 * less)) return false;
  if (!first.faulty() || !second.faulty()) return less > kMostOfCorrectCode;
  return first.finding && second.finding && first.finding->cause == second.finding->cause;
}

}  // namespace

std::optional<double> power_despite_shared_error(const Diagnosis& first, const Diagnosis& second,
                                                 const Gap& gap, double agreement) {
  if ((!first.faulty() && !second.faulty()) || gap.non_finite > 0 ||
      has_verdict(first, Verdict::overflow) || has_verdict(second, Verdict::overflow))
    return std::nullopt;
  // Narrow arithmetic scatters the two results widely, but puts no factor between them.
  const double factor = std::abs(gap.factor - 1);
  const double scatter = std::sqrt(std::max(0.0, square(gap.relative_rms()) - square(factor)));
  const double limit =
      agreement + (kStandardErrors * scatter / std::sqrt(std::max(1.0, first.score.independent)));
  if (lose_precision_alike(first, second) && factor <= limit) return 2 * limit;
  // With no reference that fits, the sides must agree as well as their operands do.
  const bool agree = first.faulty() && second.faulty() && std::isfinite(first.score.rms) &&
                     gap.relative_rms() <= agreement;
  return agree ? std::optional(2 * agreement) : std::nullopt;
}

}  // namespace shardiff
