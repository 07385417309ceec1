#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "shardiff/judge/narrow_arithmetic.hpp"
#include "shardiff/judge/suspect.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {

// A short sum in a 16-bit accumulator is no noisier than split-K. Only replaying it tells them
// apart.
std::optional<Diagnosis> replayed_accumulator(const Suspect& suspect) {
  const Index own_terms =
      suspect.reference.length / std::max<Index>(1, std::ssize(suspect.assumed.rank_ends));
  // Slices that are known to be added in 16 bits are such a running sum themselves, so only
  // rounding within a slice says anything new.
  const Index terms_in_slice =
      own_terms / std::max<Index>(suspect.side.known_slices(suspect.role), 1);
  const DType dtype = suspect.side.compute_dtype();
  // Along the tokens, micro-batches would look the same.
  const bool along_tokens =
      !suspect.role.has_tokens() && !suspect.known.contains(Cause::low_precision_accumulation);
  if (!suspect.reference.product || along_tokens || !is_16_bit(dtype) ||
      suspect.failed.independent < 200 || !std::isfinite(suspect.failed.rms))
    return std::nullopt;
  Assumptions assumptions = suspect.assumed;
  assumptions.measured = true;
  assumptions.accumulator = dtype;
  const auto rms_on_corner = [&](Index step) {
    assumptions.accumulator_step = step;
    const Region corner{{0, std::min<Index>(suspect.reference.rows(), 32)},
                        {0, std::min<Index>(suspect.reference.cols(), 128)}};
    return score(suspect.problem.reference(suspect.role.name, assumptions),
                 {{suspect.held.tensor(), suspect.strict}}, {.only = corner})
        .front()
        .rms;
  };
  // A correct sum may be rounded once at its end, before the bias.
  const double plain = std::min(rms_on_corner(0), rms_on_corner(own_terms));
  for (const Index step : {16, 8, 4, 1}) {
    if (terms_in_slice < 4 * step || !(rms_on_corner(step) < 0.8 * plain)) continue;
    const Finding finding = precision_finding(
        Cause::low_precision_accumulation,
        fmt::format("it matches a running sum that is rounded to {} after every {}", name_of(dtype),
                    counted(step, "term")),
        dtype);
    if (auto found = explained(
            suspect.fits(suspect.whole(suspect.problem)(assumptions), suspect.strict), finding))
      return found;
  }
  return std::nullopt;
}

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
    const bool added_to = suspect.split.summed || (suspect.role.name == "output" &&
                                                   suspect.problem.operands.contains("bias"));
    if (own_terms == 0 || (!on_grid && !added_to)) continue;
    // Rounded once, after every tensor-core step, or after every term.
    for (const Index steps :
         {Index{1}, ceil_div(own_terms, 16), ceil_div(own_terms, 4), own_terms}) {
      Arithmetic arithmetic = suspect.strict;
      arithmetic.truncation = suspect.lenient.truncation;
      arithmetic.accumulator_variance =
          square(unit_roundoff(dtype)) * static_cast<double>(steps) / 4;
      const auto score = fits_as_noise(
          suspect, suspect.problem.reference(suspect.role.name, suspect.assumed), arithmetic, 0.1);
      // Same-sign terms stall a narrow sum, which no fixed number of steps predicts.
      if (!score || (score->dense_rms > 0.9 && steps < own_terms) ||
          (steps == 1 && !on_grid && own_terms > 16))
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

std::optional<Diagnosis> rounded_statistic(const Suspect& suspect) {
  if (!is_norm(*suspect.problem.formula) || suspect.role.name == "grad_bias") return std::nullopt;
  // The allowance at ties could cover a small scale error among 16-bit noise, or in a few rows.
  if (suspect.side.compute_dtype() != DType::fp32 || suspect.reference.distinct_statistics < 16)
    return std::nullopt;
  // In grad_input the allowance for autograd could fit alone, so the output must have shown it.
  if (suspect.role.name == "grad_input" &&
      !suspect.known.contains(Cause::low_precision_accumulation))
    return std::nullopt;
  using enum NarrowStatistic::Kind;
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    for (const auto& [kind, what] :
         {std::pair{variance, "variance"}, {sum_of_squares, "sum of squares"}, {scale, "scale"}}) {
      Assumptions assumptions = suspect.assumed;
      assumptions.narrow_statistic = {kind, dtype};
      const Reference rounded = suspect.problem.reference(suspect.role.name, assumptions);
      // If every row rounds to one value, a constant in its place would fit too.
      if (rounded.distinct_statistics < 3) continue;
      const auto score = suspect.fits(suspect.whole(rounded), suspect.strict);
      if (!score) continue;
      return explained(
          score,
          precision_finding(
              Cause::low_precision_accumulation,
              fmt::format("it matches each row's {} rounded to {}", what, name_of(dtype)), dtype));
    }
  }
  return std::nullopt;
}

std::optional<Diagnosis> long_running_norm(const Suspect& suspect) {
  // A running sum of squares loses its small terms, so it can only come out low.
  const bool low = suspect.role.own_precision ? suspect.failed.slope < 0 : suspect.failed.slope > 0;
  if (suspect.problem.formula != &kClipFormula || !low) return std::nullopt;
  Assumptions assumptions = suspect.assumed;
  assumptions.measured = true;
  assumptions.longest_run = Index{1} << 60;
  const auto score = suspect.fits(suspect.whole(suspect.problem)(assumptions), suspect.strict);
  if (!score || score->rms > 1.2) return std::nullopt;
  return allowed(
      score,
      {Cause::low_precision_accumulation,
       fmt::format("the norm is {} low, as when millions of squares are added into one fp32 number",
                   percent(std::abs(suspect.failed.slope))),
       {{"mantissa_bits", 23}}});
}

}  // namespace shardiff
