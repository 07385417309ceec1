#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "shardiff/diagnose/narrow_arithmetic.hpp"
#include "shardiff/diagnose/suspect.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {

std::optional<Explanation> narrow_reduction(const Suspect& suspect) {
  const bool scalar = suspect.role.own_precision && suspect.side.rank_count > 1;
  if (!suspect.split.summed && !scalar) return std::nullopt;
  for (const DType dtype : kNarrowTypes) {
    if (coarser(dtype, suspect.strict.result) != dtype) continue;
    Arithmetic arithmetic = suspect.strict;
    arithmetic.partial = dtype;
    arithmetic.compute = coarser(arithmetic.compute, dtype);
    arithmetic.underflow = 0;
    std::optional<Score> score;
    if (scalar) {
      // One number has no spread to test, but a sum in a narrow type is a value of that type.
      const bool squared = suspect.problem.constants.norm_type == NormType::two;
      const double sum =
          squared ? square(suspect.held.tensor().at(0)) : suspect.held.tensor().at(0);
      const auto near_grid = [&](double value) {
        return std::abs(round_to(static_cast<float>(value), dtype) - value) <=
               4 * unit_roundoff(suspect.strict.result) * value;
      };
      const bool on_grid = near_grid(sum) || near_grid(suspect.held.tensor().at(0));
      if (on_grid && dtype != suspect.strict.result)
        score = suspect.fits(suspect.whole(suspect.reference), arithmetic);
    } else {
      Assumptions replayed = suspect.assumed;
      replayed.measured = true;
      const Reference plain = suspect.problem.reference(suspect.role.name, replayed);
      replayed.partial_dtype = dtype;
      Reference rounded = suspect.problem.reference(suspect.role.name, replayed);
      score = fits_as_noise(suspect, rounded, arithmetic, 0);
      // Rounding each rank's partial sum must bring the reference closer. Other noise would not.
      const bool seen_before = suspect.known.contains(Cause::low_precision_reduction);
      if (score && !seen_before &&
          suspect.score_of(shifted(shifted(rounded, rounded, -1), plain, 1), arithmetic).rms <
              score->rms * (suspect.problem.formula == &kAverageFormula ? 0.5 : 0.995))
        score.reset();
    }
    if (score) {
      return explained(
          score,
          precision_finding(
              Cause::low_precision_reduction,
              fmt::format("it matches a sum across {} ranks in {} ({} mantissa bits)",
                          suspect.side.rank_count, name_of(dtype), format_of(dtype).fraction_bits),
              dtype));
    }
  }
  return std::nullopt;
}

}  // namespace shardiff
