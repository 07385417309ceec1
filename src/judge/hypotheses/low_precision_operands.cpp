#include <fmt/format.h>

#include <array>

#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/suspect.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {

std::optional<Diagnosis> rounded_operands(const Suspect& suspect) {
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
        const bool in_loop = suspect.side.role(name).use == Role::Use::streamed;
        if (!all && !in_loop) tensor = suspect.side.problem().operands.at(name);
      }
      const auto score = suspect.fits(suspect.whole(problem)(suspect.assumed), arithmetic);
      // Rounding the operands must account for the error, not the allowance that came with it.
      if (!score ||
          score->rms > kMendedSigmas * suspect.score_of(suspect.reference, arithmetic).rms)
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

std::optional<Diagnosis> noisy_operands(const Suspect& suspect) {
  if (suspect.reference.exact || suspect.failed.judged < kFewestToSearch ||
      suspect.failed.sigmas_pass())
    return std::nullopt;
  for (const DType dtype : kNarrowTypes) {
    if (unit_roundoff(dtype) <= unit_roundoff(suspect.side.compute_dtype())) continue;
    // fp8 is so coarse that it would cover many defects. Only a GEMM is believed to use it.
    if (is_fp8(dtype) && !suspect.reference.product) break;
    Arithmetic arithmetic = suspect.lenient;
    arithmetic.operand_unit = unit_roundoff(dtype);
    const auto score = fits_as_noise(suspect, suspect.reference, arithmetic, kLeastRmsOfOperands);

    if (!score || score->rms > kMostRmsOfOperands || score->kurtosis > kMostKurtosisOfOperands ||
        !is_mostly_scatter(*score))
      continue;
    return allowed(
        score,
        precision_finding(Cause::low_precision_operands,
                          fmt::format("its error is that of operands with about {} mantissa bits",
                                      format_of(dtype).fraction_bits),
                          dtype));
  }
  return std::nullopt;
}

}  // namespace shardiff
