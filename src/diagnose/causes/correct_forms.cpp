// Ways of computing that the strict model rejects, and that are nevertheless right.
#include <fmt/format.h>

#include <algorithm>

#include "shardiff/diagnose/hypotheses.hpp"
#include "shardiff/diagnose/own_norms.hpp"

namespace shardiff {
namespace {

std::optional<Explanation> accepted(const std::optional<Score>& score) {
  return score ? std::optional(Explanation{std::nullopt, *score}) : std::nullopt;
}

// `lenient` without its allowance for slices.
Arithmetic unsliced(const Suspect& suspect) {
  Arithmetic arithmetic = suspect.lenient;
  arithmetic.roundings = suspect.strict.roundings;
  arithmetic.operand_unit = 0;
  return arithmetic;
}

}  // namespace

std::optional<Explanation> measured_partial_sums(const Suspect& suspect) {
  Assumptions measured = suspect.assumed;
  measured.measured = true;
  auto score = suspect.fits(suspect.whole(suspect.side.problem())(measured), suspect.strict);
  return accepted(score);
}

std::optional<Explanation> truncating_tensor_cores(const Suspect& suspect) {
  if (!suspect.may_use_tensor_cores()) return std::nullopt;
  Arithmetic arithmetic = suspect.strict;
  arithmetic.truncation = kFp32Unit;
  return accepted(
      suspect.fits_either_way(suspect.whole(suspect.side.problem()), suspect.assumed, arithmetic));
}

std::optional<Explanation> other_cast_placement(const Suspect& suspect) {
  const DType compute = suspect.side.compute_dtype();
  if (!is_16_bit(compute) || suspect.role.own_precision) return std::nullopt;
  if (is_norm(*suspect.problem.formula)) {
    for (const auto& [cast, what] : {std::pair{ExtraCast::normalised, "the normalised input"},
                                     {ExtraCast::statistic, "each row's scale"}}) {
      Assumptions assumptions = suspect.assumed;
      assumptions.cast = cast;
      const Finding finding{
          Cause::cast_placement,
          fmt::format("{} is rounded to {} before the gain", what, name_of(compute))};
      const auto score =
          suspect.fits_either_way(suspect.whole(suspect.problem), assumptions, suspect.strict);
      // A cast that did not happen only adds scatter, in which a slope could hide.
      if (score && score->rms < suspect.failed.rms) return explained(score, finding);
    }
  }
  const bool mixed = std::ranges::any_of(suspect.side.tensors, [&](const auto& entry) {
    return entry.second.tensor().dtype() != compute;
  });
  if (!mixed) return std::nullopt;
  return explained(
      suspect.fits_either_way(suspect.whole(suspect.problem), suspect.assumed, unsliced(suspect)),
      {Cause::cast_placement,
       fmt::format("it is computed in {} whatever it is stored in, as under autocast",
                   name_of(compute))});
}

std::optional<Explanation> narrow_slices(const Suspect& suspect) {
  // More noise is no excuse for a slope.
  if (suspect.failed.sigmas_pass() || suspect.lenient.roundings == suspect.strict.roundings)
    return std::nullopt;
  Arithmetic arithmetic = suspect.lenient;
  arithmetic.operand_unit = 0;
  const auto score =
      suspect.fits_either_way(suspect.whole(suspect.problem), suspect.assumed, arithmetic);
  if (!score || !looks_like_rounding(suspect, *score)) return std::nullopt;
  // That many slices leave up to 0.55 sigmas. More, within the same limits, is a narrow
  // accumulator.
  const double rms =
      suspect.score_of(suspect.problem.reference(suspect.role.name, suspect.assumed), arithmetic)
          .dense_rms;
  if (rms > 0.58 + ((score->rms_limit - 1.5) / 2 / std::sqrt(score->density))) return std::nullopt;
  return explained(score, {Cause::gemm_algorithm,
                           fmt::format("its error fits a sum cut into up to {} slices that are "
                                       "added in {}, as split-K or micro-batches do",
                                       suspect.most_slices(), name_of(arithmetic.partial))});
}

std::optional<Explanation> rounded_tensor_norms(const Suspect& suspect) {
  if (!suspect.role.own_precision || suspect.strict.compute == suspect.side.compute_dtype())
    return std::nullopt;
  Arithmetic arithmetic = suspect.strict;
  arithmetic.compute = suspect.side.compute_dtype();
  // One rounding of each tensor's norm, where the model allows for several.
  auto score = suspect.fits(suspect.whole(suspect.reference), arithmetic);
  if (score && score->max.value > 1.2) score.reset();
  return explained(score, {Cause::cast_placement,
                           fmt::format("its error fits each tensor's norm being rounded to {}",
                                       name_of(arithmetic.compute))});
}

std::optional<Explanation> fp8_accumulator(const Suspect& suspect) {
  if (!suspect.has_fp8_operands()) return std::nullopt;
  Arithmetic arithmetic = suspect.lenient;
  arithmetic.truncation = 0x1p-14;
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
  return explained(
      score,
      {Cause::gemm_algorithm,
       "its error fits the 14-bit accumulator that fp8 tensor cores have on Ada and Hopper"});
}

std::optional<Explanation> follows_own_norm(const Suspect& suspect) {
  return accepted(follows_norms(suspect, saved_norms(suspect)));
}

}  // namespace shardiff
