// A linear layer's own hypotheses: the ways in which a GEMM adds, and where the bias goes.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "scales.hpp"
#include "shardiff/diff/gap.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/ops/linear/formula.hpp"

namespace shardiff {
namespace {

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

std::optional<Diagnosis> fp8_accumulator(const Suspect& suspect) {
  if (!suspect.fp8_operands) return std::nullopt;
  Arithmetic arithmetic = unsliced(suspect);
  arithmetic.truncation = kFp8Truncation;
  // One block already truncates each of its terms, however short the sum.
  // A subnormal is aligned as the smallest normal would be, which costs it up to three bits more.
  arithmetic.accumulator_variance = 0x1p-22;
  arithmetic.underflow = 0x1p-26 * largest_scale(suspect.problem, suspect.role.needs) /
                         unit_roundoff(arithmetic.partial);
  const auto score =
      suspect.fits_either_way(suspect.whole(suspect.problem), suspect.assumed, arithmetic);
  // Truncation can only shrink a result, and not by a count of ranks.
  const bool miscounted =
      counting_factor(1 + suspect.failed.slope, suspect.side.rank_count, kCountSlackOfFp8)
          .has_value();
  if (!score || miscounted || score->slope > kMostSlopeOfTruncation ||
      score->max.value > std::max(kMostPeakOverRms * score->rms, 1.0))
    return std::nullopt;
  return allowed(
      score,
      {Cause::gemm_algorithm,
       "its error fits the 14-bit accumulator that fp8 tensor cores have on Ada and Hopper"});
}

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
      suspect.failed.independent < kFewestForAccumulator || !std::isfinite(suspect.failed.rms))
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
    if (terms_in_slice < kFewestSteps * step || !(rms_on_corner(step) < kLeftByAccumulator * plain))
      continue;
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

std::optional<Diagnosis> autocast_layer(const Suspect& suspect) {
  if (!suspect.reference.product || suspect.side.compute_dtype() != DType::fp32)
    return std::nullopt;
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    Arithmetic arithmetic = suspect.strict;
    arithmetic.compute = arithmetic.partial = dtype;
    const Reference cast =
        suspect.with_cast_operands({dtype}).reference(suspect.role.name, suspect.assumed);
    const auto score = fits_as_noise(suspect, cast, arithmetic, kLeastRmsOfAllowance);
    // Casting the operands must bring the reference closer. Other noise of this size would not.
    if (!score || score->rms > kLeftByCast * suspect.score_of(suspect.reference, arithmetic).rms)
      continue;
    Finding finding = precision_finding(
        Cause::low_precision_operands,
        fmt::format("it matches operands and partial sums in {}, as under autocast",
                    name_of(dtype)),
        dtype);
    finding.remedy =
        "Turn autocast off for this layer. If it is intended, pass --allow low-precision-operands.";
    return explained(score, finding);
  }
  return std::nullopt;
}

std::optional<Diagnosis> bias_per_rank(const Suspect& suspect) {
  const auto bias = suspect.addend();
  if (!bias || !suspect.split.summed) return std::nullopt;
  const Index ranks = std::ssize(suspect.split.shares);
  const Tensor repeated = summed(std::vector<Tensor>(ranks, *bias), DType::fp64);
  return explained(
      suspect.fits_leniently(suspect.whole(suspect.with_addend(repeated))),
      {Cause::bias_per_rank,
       fmt::format("the bias was added on each of the {} ranks, before their sum", ranks),
       {{"times", static_cast<double>(ranks)}}});
}

// Where the values are alike, a repeated bias is nearly one factor.
std::optional<Diagnosis> factor_for_bias(const Suspect& suspect, Cause found) {
  return found == Cause::bias_per_rank ? wrong_scale(suspect) : std::nullopt;
}

Finding why_gemms_differ(const Side& sharded, const Role& result, const TensorJudgement& tensor) {
  if (result.name == "grad_bias" || sum_is_split(sharded, result))
    return why_sums_differ(sharded, result, tensor);
  if (sharded.addend_of(result) && (flips_too_often(tensor) || sharded.hints.casts_elsewhere))
    return rounded_elsewhere(tensor, "before the bias");
  return {Cause::gemm_algorithm,
          "the operands are equal and no sum crosses ranks, so the shard's GEMM added in another "
          "order"};
}

}  // namespace

const Hypotheses& LinearFormula::hypotheses() const {
  static const Hypotheses ordered{
      .correct_forms = {measured_partial_sums, truncating_tensor_cores, flushed_subnormals,
                        rounded_before_addend, replayed_accumulator, replayed_slices,
                        fault_within_allowance, mixed_dtypes, narrow_slices},
      .faults = {kOutOfRange,
                 kMissingReduction,
                 {bias_per_rank, Cause::bias_per_rank, Predicts::values},
                 kMisplacedShards,
                 kRoundedOperands,
                 kOneRankMiscounted,
                 kDroppedTerms,
                 {fp8_accumulator, {}, Predicts::noise},
                 kWrongScale,
                 kMiscountedAddend,
                 kScaledShards,
                 {autocast_layer, {}, Predicts::noise},
                 kNarrowReduction,
                 kNarrowAccumulator,
                 kNoisyOperands},
      .hidden = {one_rank_miscounted, replayed_accumulator, passing_narrow_partials},
      .look_alike = factor_for_bias,
      .why_bits_differ = why_gemms_differ,
      .why_operand_differs = quantised_otherwise};
  return ordered;
}

}  // namespace shardiff
