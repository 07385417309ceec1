#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/suspect.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {

std::optional<Diagnosis> narrow_accumulator(const Suspect& suspect) {
  // Rounding more often adds noise. It does not explain a slope alone.
  if (suspect.failed.sigmas_pass()) return std::nullopt;
  const Index own_terms = suspect.own_terms();
  const Tensor start = first_elements(suspect.held.tensor(), 1024);
  // Many fp16 roundings are as noisy as a few in bf16, so the values say which to believe.
  std::array dtypes{DType::fp16, DType::bf16};
  if (holds_only(DType::bf16, start)) std::ranges::reverse(dtypes);
  for (const DType dtype : dtypes) {
    // A result is no finer than its accumulator, unless ranks' results were added afterwards.
    const bool on_grid = holds_only(dtype, start);
    const bool added_to = suspect.split.summed || suspect.reference.has_addend;
    if (own_terms == 0 || (!on_grid && !added_to)) continue;
    // Rounded once, after every tensor-core step, or after every term.
    for (const Index steps :
         {Index{1}, ceil_div(own_terms, kTermsInStep), ceil_div(own_terms, 4), own_terms}) {
      Arithmetic arithmetic = suspect.strict;
      arithmetic.truncation = suspect.lenient.truncation;
      arithmetic.accumulator_variance =
          square(unit_roundoff(dtype)) * static_cast<double>(steps) / 4;
      const auto score =
          fits_as_noise(suspect, suspect.problem.reference(suspect.role.name, suspect.assumed),
                        arithmetic, kLeastRmsOfAllowance);
      // Same-sign terms stall a narrow sum, which no fixed number of steps predicts.
      if (!score || (score->dense_rms > kMostRmsOfSteps && steps < own_terms) ||
          (steps == 1 && !on_grid && own_terms > kTermsInStep))
        continue;
      return allowed(
          score,
          precision_finding(Cause::low_precision_accumulation,
                            fmt::format("its error is that of a running sum rounded to {} about {}",
                                        name_of(dtype), counted(steps, "time")),
                            dtype));
    }
  }
  return std::nullopt;
}

}  // namespace shardiff
