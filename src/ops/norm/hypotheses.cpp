#include "hypotheses.hpp"

#include <fmt/format.h>

#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

std::optional<Diagnosis> rounded_before_gain(const Suspect& suspect) {
  const DType compute = suspect.side.compute_dtype();
  if (!is_16_bit(compute)) return std::nullopt;
  for (const auto& [cast, what] : {std::pair{NormFormula::Cast::normalised, "the normalised input"},
                                   {NormFormula::Cast::statistic, "each row's scale"}}) {
    const auto evidence =
        fmt::format("{} is rounded to {} before the weight is applied", what, name_of(compute));
    if (auto found = fits_with_cast(suspect, suspect.problem.with(&NormFormula::cast, cast),
                                    suspect.assumed, evidence))
      return found;
  }
  return std::nullopt;
}

std::optional<Diagnosis> squares_out_of_range(const Suspect& suspect) {
  using enum NormFormula::OverflowAt;
  const auto test = [&](DType range, NormFormula::OverflowAt where) {
    // Code that squares in 16 bits does its other steps in them too.
    return overflow_in(suspect, suspect.problem.with(&NormFormula::overflow_at, where), range,
                       true);
  };
  for (const DType range : overflow_ranges(suspect)) {
    for (const auto where : {terms, sums}) {
      if (auto found = test(range, where)) return found;
    }
  }
  const bool takes_cube =
      suspect.role.name == "grad_input" && suspect.side.compute_dtype() == DType::fp16;
  return takes_cube ? test(DType::fp16, cube) : std::nullopt;
}

std::optional<Diagnosis> local_statistics(const Suspect& suspect) {
  if (suspect.split.axis != "width") return std::nullopt;
  return explained(
      suspect.fits_leniently([&](const Assumptions& assumptions) {
        return group_parts(suspect, suspect.problem, MeshAxis{}, assumptions);
      }),
      {Cause::local_statistics,
       fmt::format("each of the {} ranks normalises by the statistics of its own part of a row",
                   suspect.split.shares.size())});
}

std::optional<Diagnosis> rounded_statistic(const Suspect& suspect) {
  if (suspect.role.name == "grad_bias") return std::nullopt;
  // The allowance at ties could cover a small scale error among 16-bit noise, or in a few rows.
  if (suspect.side.compute_dtype() != DType::fp32 ||
      suspect.reference.distinct_statistics < kEnoughToAverage)
    return std::nullopt;
  // In grad_input the allowance for autograd could fit alone, so the output must have shown it.
  if (suspect.role.name == "grad_input" &&
      !suspect.known.contains(Cause::low_precision_accumulation))
    return std::nullopt;
  using enum NormFormula::NarrowStatistic::Kind;
  for (const DType dtype : {DType::fp16, DType::bf16}) {
    for (const auto& [kind, what] :
         {std::pair{variance, "variance"}, {sum_of_squares, "sum of squares"}, {scale, "scale"}}) {
      const Reference rounded =
          suspect.problem.with(&NormFormula::narrow_statistic, {{kind, dtype}})
              .reference(suspect.role.name, suspect.assumed);
      // If every row rounds to one value, a constant in its place would fit too.
      if (rounded.distinct_statistics < kFewestDistinctRows) continue;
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

// Only for the bias: the weight's terms may be rounded to 16 bits, which looks like narrow sums.
std::optional<Diagnosis> narrow_partials_of_bias(const Suspect& suspect) {
  return suspect.role.name == "grad_bias" ? passing_narrow_partials(suspect) : std::nullopt;
}

// Another epsilon is nearly one factor where the rows' variances are alike. In one or two rows they
// are the same thing.
std::optional<Diagnosis> epsilon_or_factor(const Suspect& suspect, Cause found) {
  if (suspect.reference.distinct_statistics < kFewestDistinctRows) return std::nullopt;
  if (found == Cause::wrong_scale) return fitted_epsilon(suspect);
  return found == Cause::wrong_epsilon ? wrong_scale(suspect) : std::nullopt;
}

Finding why_norms_differ(const Side& sharded, const Role& result, const TensorJudgement& tensor) {
  if (auto split = sum_is_split(sharded, result)) return *split;
  if (flips_too_often(tensor)) return rounded_elsewhere(tensor, "before the weight is applied");
  if (!result.has_tokens()) return why_sums_differ(sharded, result, tensor);
  return {Cause::reduction_order, "each row's statistics are added up in another order"};
}

}  // namespace

const Hypotheses& NormFormula::hypotheses() const {
  static const Hypotheses ordered{
      .correct_forms = {measured_partial_sums, rounded_before_addend, replayed_slices,
                        fault_within_allowance, rounded_before_gain, mixed_dtypes, narrow_slices},
      .faults = {{squares_out_of_range, Cause::out_of_range, Predicts::noise},
                 kMissingReduction,
                 {local_statistics, Cause::local_statistics, Predicts::values},
                 kMisplacedShards,
                 kRoundedOperands,
                 {rounded_statistic, Cause::low_precision_accumulation, Predicts::values},
                 kOneRankMiscounted,
                 kDroppedTerms,
                 {other_variance, {}, Predicts::values},
                 {customary_epsilon, Cause::wrong_epsilon, Predicts::values},
                 kWrongScale,
                 kMiscountedAddend,
                 {fitted_epsilon, Cause::wrong_epsilon, Predicts::values},
                 kScaledShards,
                 {row_factors, {}, Predicts::values},
                 kNarrowReduction,
                 kNarrowAccumulator,
                 {follows_narrow_statistics, {}, Predicts::noise},
                 kNoisyOperands},
      .hidden = {one_rank_miscounted, narrow_partials_of_bias},
      .look_alike = epsilon_or_factor,
      .why_bits_differ = why_norms_differ};
  return ordered;
}

}  // namespace shardiff
