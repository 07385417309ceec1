#pragma once

#include <array>

#include "shardiff/judge/hypotheses.hpp"

// The pieces that hypotheses are built from, the judge's own and the operators' alike.
namespace shardiff {

// A wide allowance would also cover many defects. Rounding, unlike them, is spread over the whole
// tensor and is no product of a few rows and columns.
[[nodiscard]] bool looks_like_rounding(const Suspect& suspect, const Score& score);

// How many roundings to `dtype`, of numbers as large as a partial sum, the bulk of each shard's
// errors shows. A factor and the worst few errors are set aside, so that a fault does not count.
// Shards of one size run the same kernel, so each gets the least of theirs. Nothing for a shard
// with too few elements to tell.
[[nodiscard]] std::vector<std::optional<double>> roundings_shown(const Suspect& suspect,
                                                                 DType dtype);

// With three digits of its distance from 1.
[[nodiscard]] std::string factor_text(double factor);

// "1/4" or "sqrt(2)" for a factor that counting ranks wrongly would give, within `slack`.
[[nodiscard]] std::optional<std::pair<double, std::string>> counting_factor(double factor,
                                                                            Index ranks,
                                                                            double slack);

// From finest to coarsest.
inline constexpr std::array kNarrowTypes{DType::fp16, DType::bf16, DType::e4m3, DType::e5m2};

[[nodiscard]] inline Finding precision_finding(Cause cause, std::string evidence, DType dtype) {
  return {cause, std::move(evidence), {{"mantissa_bits", format_of(dtype).fraction_bits}}};
}

// The error must also be of about the size that the allowance predicts.
[[nodiscard]] inline std::optional<Score> fits_as_noise(const Suspect& suspect,
                                                        const Reference& reference,
                                                        const Arithmetic& arithmetic,
                                                        double least_rms) {
  auto score = suspect.fits(suspect.whole(reference), arithmetic);
  if (score && (score->dense_rms < least_rms || !looks_like_rounding(suspect, *score)))
    score.reset();
  return score;
}

// Narrow arithmetic scatters a result. It does not mostly scale it.
[[nodiscard]] inline bool is_mostly_scatter(const Score& score) {
  return std::abs(score.slope) <= score.rms * score.relative_noise / 2;
}

// `problem` and `assumptions` add a cast to the formula, which must bring the reference closer.
[[nodiscard]] std::optional<Diagnosis> fits_with_cast(const Suspect& suspect,
                                                      const Problem& problem,
                                                      const Assumptions& assumptions,
                                                      const std::string& evidence);

// The lenient arithmetic without its allowances for slices and for rounded operands.
[[nodiscard]] Arithmetic unsliced(const Suspect& suspect);

// The dtypes whose range an intermediate may have had, and the test of one. `narrow_steps` allows
// for code that takes its other steps in that dtype too.
[[nodiscard]] std::vector<DType> overflow_ranges(const Suspect& suspect);
[[nodiscard]] std::optional<Diagnosis> overflow_in(const Suspect& suspect, const Problem& problem,
                                                   DType range, bool narrow_steps);

// Each rank against the problem of its own group.
[[nodiscard]] Parts group_parts(const Suspect& suspect, const Problem& whole, const MeshAxis& group,
                                const Assumptions& assumptions);

// A sum that stops within groups of ranks. `other_form` is a further problem that such a group may
// have solved, as when it divides by its own size.
[[nodiscard]] std::optional<Diagnosis> summed_within_groups(
    const Suspect& suspect,
    const std::function<std::optional<Problem>(const MeshAxis& group)>& other_form);

// Tries `fits` with the sum across ranks in each narrow type.
[[nodiscard]] std::optional<Diagnosis> reduced_narrowly(
    const Suspect& suspect, const std::function<std::optional<Score>(const Arithmetic&)>& fits);
// Without the rounding of each rank's partial sum, at least `least_left` of the error must remain.
[[nodiscard]] std::optional<Score> fits_as_narrow_sum(const Suspect& suspect,
                                                      const Arithmetic& arithmetic,
                                                      double least_left);

// For why_bits_differ: the ranks split the sum; the sides round at other steps, such as `example`.
[[nodiscard]] std::optional<Finding> sum_is_split(const Side& sharded, const Role& result);
[[nodiscard]] bool flips_too_often(const TensorJudgement& tensor);
[[nodiscard]] Finding rounded_elsewhere(const TensorJudgement& tensor, std::string_view example);

}  // namespace shardiff
