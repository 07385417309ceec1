// Ways of computing that the strict model rejects, and that are nevertheless right.
#include <fmt/format.h>

#include <algorithm>

#include "shardiff/diff/gap.hpp"
#include "shardiff/judge/hypotheses.hpp"
#include "shardiff/judge/own_norms.hpp"

namespace shardiff {
namespace {

// `lenient` without its allowance for slices.
Arithmetic unsliced(const Suspect& suspect) {
  Arithmetic arithmetic = suspect.lenient;
  arithmetic.roundings = suspect.strict.roundings;
  arithmetic.operand_unit = 0;
  return arithmetic;
}

std::optional<Diagnosis> with_extra_cast(const Suspect& suspect, ExtraCast cast,
                                         const std::string& evidence) {
  Assumptions assumptions = suspect.assumed;
  assumptions.cast = cast;
  const auto score =
      suspect.fits_either_way(suspect.whole(suspect.problem), assumptions, suspect.strict);
  // A cast that did not happen only adds scatter, in which a slope could hide.
  if (!score || score->rms >= suspect.failed.rms) return std::nullopt;
  return explained(score, {Cause::cast_placement, evidence});
}

}  // namespace

std::optional<Diagnosis> measured_partial_sums(const Suspect& suspect) {
  Assumptions measured = suspect.assumed;
  measured.measured = true;
  return allowed(suspect.fits(suspect.whole(suspect.side.problem())(measured), suspect.strict),
                 {Cause::reduction_order,
                  "its terms cancel, repeat or are sorted, so their sum is as far off as replaying "
                  "it in fp32 shows that it can be"});
}

std::optional<Diagnosis> truncating_tensor_cores(const Suspect& suspect) {
  if (suspect.lenient.truncation == 0) return std::nullopt;
  Arithmetic arithmetic = suspect.strict;
  arithmetic.truncation = kFp32Unit;
  return allowed(
      suspect.fits_either_way(suspect.whole(suspect.side.problem()), suspect.assumed, arithmetic),
      {Cause::gemm_algorithm, "its error fits tensor cores, which truncate as they add"});
}

std::optional<Diagnosis> flushed_subnormals(const Suspect& suspect) {
  if (!suspect.reference.product || suspect.side.compute_dtype() != DType::bf16)
    return std::nullopt;
  // A term loses up to one smallest normal: as an operand, times the other one, or as a product.
  double largest = 1;
  for (const auto& [name, tensor] : suspect.problem.operands)
    largest = std::max(largest, measure_gap(tensor, tensor).expected_max);
  Arithmetic arithmetic = suspect.strict;
  arithmetic.underflow = static_cast<double>(suspect.reference.length) * largest *
                         smallest_normal(DType::bf16) / 4 / unit_roundoff(arithmetic.partial);
  const auto score = suspect.fits(suspect.whole(suspect.reference), arithmetic);
  if (!score || score->rms > suspect.failed.rms / 2) return std::nullopt;
  return allowed(
      score,
      {Cause::gemm_algorithm,
       "its error fits a CPU's bf16 instructions, which take numbers below 1.2e-38 for zero"});
}

// Every value of a column then has the same bias rounded onto the same grid, and so errs alike.
std::optional<Diagnosis> rounded_before_bias(const Suspect& suspect) {
  const DType compute = suspect.side.compute_dtype();
  if (!suspect.reference.adds_bias || !is_16_bit(compute)) return std::nullopt;
  return with_extra_cast(suspect, ExtraCast::before_bias,
                         fmt::format("it is rounded to {} before the bias", name_of(compute)));
}

std::optional<Diagnosis> other_cast_placement(const Suspect& suspect) {
  const DType compute = suspect.side.compute_dtype();
  if (!is_16_bit(compute) || suspect.role.own_precision) return std::nullopt;
  if (is_norm(*suspect.problem.formula)) {
    for (const auto& [cast, what] : {std::pair{ExtraCast::normalised, "the normalised input"},
                                     {ExtraCast::statistic, "each row's scale"}}) {
      const auto evidence =
          fmt::format("{} is rounded to {} before the gain", what, name_of(compute));
      if (auto found = with_extra_cast(suspect, cast, evidence)) return found;
    }
  }
  const bool mixed = std::ranges::any_of(suspect.side.tensors, [&](const auto& entry) {
    return entry.second.tensor().dtype() != compute;
  });
  if (!mixed) return std::nullopt;
  const Finding finding{
      Cause::cast_placement,
      fmt::format("it is computed in {} whatever it is stored in, as under autocast",
                  name_of(compute))};
  Arithmetic arithmetic = unsliced(suspect);
  arithmetic.partial = suspect.strict.partial;
  const PartsUnder parts = suspect.whole(suspect.problem);
  if (const auto score = suspect.fits_either_way(parts, suspect.assumed, arithmetic))
    return explained(score, finding);
  // A result that was itself rounded to that type errs so in every element, not in a few.
  const auto shown = roundings_shown(suspect, compute);
  if (std::ranges::any_of(shown,
                          [](const auto& roundings) { return roundings && *roundings < 0.1; }))
    return std::nullopt;
  return allowed(suspect.fits_either_way(parts, suspect.assumed, unsliced(suspect)), finding);
}

std::optional<Diagnosis> rounded_tensor_norms(const Suspect& suspect) {
  if (!suspect.role.own_precision || suspect.strict.compute == suspect.side.compute_dtype())
    return std::nullopt;
  Arithmetic arithmetic = suspect.strict;
  arithmetic.compute = suspect.side.compute_dtype();
  // One rounding of each tensor's norm, where the model allows for several.
  auto score = suspect.fits(suspect.whole(suspect.reference), arithmetic);
  if (score && score->max.value > 1.2) score.reset();
  return allowed(score, {Cause::cast_placement,
                         fmt::format("its error fits each tensor's norm being rounded to {}",
                                     name_of(arithmetic.compute))});
}

std::optional<Diagnosis> fp8_accumulator(const Suspect& suspect) {
  if (!suspect.fp8_operands) return std::nullopt;
  Arithmetic arithmetic = unsliced(suspect);
  arithmetic.truncation = kFp8Truncation;
  // One block already truncates each of its terms, however short the sum.
  // A subnormal is aligned as the smallest normal would be, which costs it up to three bits more.
  arithmetic.accumulator_variance = 0x1p-22;
  arithmetic.underflow = 0x1p-26 / unit_roundoff(arithmetic.partial);
  const auto score =
      suspect.fits_either_way(suspect.whole(suspect.problem), suspect.assumed, arithmetic);
  // Truncation can only shrink a result, and not by a count of ranks.
  const bool miscounted =
      counting_factor(1 + suspect.failed.slope, suspect.side.rank_count, 0.02).has_value();
  if (!score || miscounted || score->slope > 0.01 ||
      score->max.value > std::max(16 * score->rms, 1.0))
    return std::nullopt;
  return allowed(
      score,
      {Cause::gemm_algorithm,
       "its error fits the 14-bit accumulator that fp8 tensor cores have on Ada and Hopper"});
}

std::optional<Diagnosis> follows_own_norm(const Suspect& suspect) {
  const auto score = follows_norms(suspect, saved_norms(suspect));
  return score ? std::optional(Diagnosis{*score}) : std::nullopt;
}

}  // namespace shardiff
