// The right formula in narrower arithmetic than the dtypes suggest.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "shardiff/diagnose/suspect.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// From finest to coarsest.
constexpr std::array kNarrowTypes{DType::fp16, DType::bf16, DType::e4m3, DType::e5m2};

Finding precision_finding(Cause cause, std::string evidence, DType dtype) {
  return {cause, std::move(evidence), {{"mantissa_bits", format_of(dtype).fraction_bits}}};
}

// The error must also be of about the size that the allowance predicts.
std::optional<Score> fits_as_noise(const Suspect& suspect, const Reference& reference,
                                   const Arithmetic& arithmetic, double least_rms) {
  auto score = suspect.fits(suspect.whole(reference), arithmetic);
  if (score && (score->rms < least_rms || !looks_like_rounding(suspect, *score))) score.reset();
  return score;
}

}  // namespace

std::optional<Explanation> rounded_operands(const Suspect& suspect) {
  constexpr std::array<Cast, 7> kCasts{{{DType::tf32, Ties::even},
                                        {DType::tf32, Ties::away},
                                        {DType::tf32, Ties::truncate},
                                        {DType::fp16},
                                        {DType::bf16},
                                        {DType::e4m3},
                                        {DType::e5m2}}};
  if (suspect.reference.exact) return std::nullopt;
  Arithmetic arithmetic = suspect.lenient;
  arithmetic.operand_unit = 0;
  if (suspect.reference.product) arithmetic.truncation = kFp32Unit;
  for (const Cast cast : kCasts) {
    if (coarser(suspect.side.compute_dtype(), cast.dtype) != cast.dtype ||
        cast.dtype == suspect.side.compute_dtype())
      continue;
    Problem problem = suspect.with_cast_operands(cast);
    // Every operand, or only those that a kernel's main loop reads.
    for (const bool all : {true, false}) {
      for (auto& [name, tensor] : problem.operands) {
        const bool in_loop = is_norm(*problem.formula) ? name == "input" : name != "bias";
        if (!all && !in_loop) tensor = suspect.side.problem().operands.at(name);
      }
      const auto score = suspect.fits(suspect.whole(problem)(suspect.assumed), arithmetic);
      // Rounding the operands must account for the error, not the allowance that came with it.
      if (!score || score->rms > 0.7 * suspect.score_of(suspect.reference, arithmetic).rms)
        continue;
      return explained(
          score,
          precision_finding(Cause::low_precision_operands,
                            fmt::format("it matches operands {} to {} ({} mantissa bits)",
                                        cast.ties == Ties::truncate ? "truncated" : "rounded",
                                        name_of(cast.dtype), format_of(cast.dtype).fraction_bits),
                            cast.dtype));
    }
  }
  return std::nullopt;
}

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
      const bool seen_before =
          std::ranges::count(suspect.known, Cause::low_precision_reduction) > 0;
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

// A short sum in a 16-bit accumulator is no noisier than split-K. Only replaying it tells them
// apart.
std::optional<Explanation> replayed_accumulator(const Suspect& suspect) {
  const Index own_terms =
      suspect.reference.length / std::max<Index>(1, std::ssize(suspect.assumed.rank_ends));
  const DType dtype = suspect.side.compute_dtype();
  // Along the tokens, micro-batches would look the same.
  const bool along_tokens =
      !suspect.role.axes.starts_with('T') &&
      std::ranges::count(suspect.known, Cause::low_precision_accumulation) == 0;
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
  const double plain = rms_on_corner(0);
  for (const Index step : {16, 8, 4, 1}) {
    if (own_terms < 4 * step || !(rms_on_corner(step) < 0.8 * plain)) continue;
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

std::optional<Explanation> narrow_accumulator(const Suspect& suspect) {
  const Index own_terms =
      suspect.reference.length / (suspect.split.summed ? std::ssize(suspect.split.pieces) : 1);
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    // A result is no finer than its accumulator, unless ranks' results were added afterwards.
    const Tensor start = slice(suspect.held.tensor().flattened(), 0,
                               {0, std::min<Index>(suspect.held.tensor().size(), 1024)});
    const bool on_grid = bitwise_equal(converted(start, DType::fp32), after_cast(start, {dtype}));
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
      if (!score || (score->rms > 0.9 && steps < own_terms) ||
          (steps == 1 && !on_grid && own_terms > 16))
        continue;
      return explained(
          score,
          precision_finding(Cause::low_precision_accumulation,
                            fmt::format("its error is that of a running sum rounded to {} about {}",
                                        name_of(dtype), counted(steps, "time")),
                            dtype));
    }
  }
  return std::nullopt;
}

std::optional<Explanation> long_running_norm(const Suspect& suspect) {
  // A running sum of squares loses its small terms, so it can only come out low.
  const bool low = suspect.role.own_precision ? suspect.failed.slope < 0 : suspect.failed.slope > 0;
  if (suspect.problem.formula != &kClipFormula || !low) return std::nullopt;
  Assumptions assumptions = suspect.assumed;
  assumptions.measured = true;
  assumptions.longest_run = Index{1} << 60;
  const auto score = suspect.fits(suspect.whole(suspect.problem)(assumptions), suspect.strict);
  if (!score || score->rms > 1.2) return std::nullopt;
  return explained(
      score,
      {Cause::low_precision_accumulation,
       fmt::format("the norm is {} low, as when millions of squares are added into one fp32 number",
                   percent(std::abs(suspect.failed.slope))),
       {{"mantissa_bits", 23}}});
}

std::optional<Explanation> noisy_operands(const Suspect& suspect) {
  if (suspect.reference.exact || suspect.failed.judged < 16 || suspect.failed.sigmas_pass())
    return std::nullopt;
  for (const DType dtype : kNarrowTypes) {
    if (unit_roundoff(dtype) <= unit_roundoff(suspect.side.compute_dtype())) continue;
    // fp8 is so coarse that it would cover many defects. Only a GEMM is believed to use it.
    if (is_fp8(dtype) && !suspect.reference.product) break;
    Arithmetic arithmetic = suspect.lenient;
    arithmetic.operand_unit = unit_roundoff(dtype);
    const auto score = fits_as_noise(suspect, suspect.reference, arithmetic, 0.25);
    // Rounded operands scatter a result. They do not mostly scale it.
    if (!score || score->rms > 1.3 || score->kurtosis > 8 ||
        std::abs(score->slope) > score->rms * score->relative_noise / 2)
      continue;
    return explained(
        score,
        precision_finding(Cause::low_precision_operands,
                          fmt::format("its error is that of operands with about {} mantissa bits",
                                      format_of(dtype).fraction_bits),
                          dtype));
  }
  return std::nullopt;
}

}  // namespace shardiff
