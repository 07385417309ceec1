#pragma once

#include <optional>

#include "shardiff/judge/suspect.hpp"

// Accounts of a result that failed the strict model. Each is tested in a file of causes/.
namespace shardiff {

// Correct code in other forms.
std::optional<Diagnosis> measured_partial_sums(const Suspect& suspect);
std::optional<Diagnosis> truncating_tensor_cores(const Suspect& suspect);
std::optional<Diagnosis> flushed_subnormals(const Suspect& suspect);
std::optional<Diagnosis> rounded_before_bias(const Suspect& suspect);
std::optional<Diagnosis> other_cast_placement(const Suspect& suspect);
std::optional<Diagnosis> replayed_slices(const Suspect& suspect);
std::optional<Diagnosis> narrow_slices(const Suspect& suspect);
std::optional<Diagnosis> rounded_tensor_norms(const Suspect& suspect);
std::optional<Diagnosis> fp8_accumulator(const Suspect& suspect);
std::optional<Diagnosis> follows_own_norm(const Suspect& suspect);
// Faults.
std::optional<Diagnosis> out_of_range(const Suspect& suspect);
std::optional<Diagnosis> missing_reduction(const Suspect& suspect);
std::optional<Diagnosis> one_rank_miscounted(const Suspect& suspect);
std::optional<Diagnosis> local_statistics(const Suspect& suspect);
std::optional<Diagnosis> miscounted_gradients(const Suspect& suspect);
std::optional<Diagnosis> bias_per_rank(const Suspect& suspect);
std::optional<Diagnosis> misplaced_shards(const Suspect& suspect);
std::optional<Diagnosis> dropped_terms(const Suspect& suspect);
std::optional<Diagnosis> other_variance(const Suspect& suspect);
std::optional<Diagnosis> customary_epsilon(const Suspect& suspect);
std::optional<Diagnosis> fitted_epsilon(const Suspect& suspect);
std::optional<Diagnosis> row_factors(const Suspect& suspect);
std::optional<Diagnosis> follows_narrow_statistics(const Suspect& suspect);
std::optional<Diagnosis> miscounted_bias(const Suspect& suspect);
std::optional<Diagnosis> autocast_layer(const Suspect& suspect);
std::optional<Diagnosis> wrong_scale(const Suspect& suspect);
std::optional<Diagnosis> scaled_shards(const Suspect& suspect);
std::optional<Diagnosis> rounded_operands(const Suspect& suspect);
std::optional<Diagnosis> narrow_reduction(const Suspect& suspect);
std::optional<Diagnosis> replayed_accumulator(const Suspect& suspect);
std::optional<Diagnosis> narrow_accumulator(const Suspect& suspect);
std::optional<Diagnosis> rounded_statistic(const Suspect& suspect);
std::optional<Diagnosis> long_running_norm(const Suspect& suspect);
std::optional<Diagnosis> noisy_operands(const Suspect& suspect);

// A wide allowance would also cover many defects. Rounding, unlike them, is spread over the whole
// tensor and is no product of a few rows and columns.
[[nodiscard]] bool looks_like_rounding(const Suspect& suspect, const Score& score);

// Tries them in order, known causes first. Nothing means that none fits. It may narrow
// the suspect's allowances on the way.
[[nodiscard]] std::optional<Diagnosis> explain(Suspect& suspect);

// The strict model can pass a rank that is lost in a long 16-bit ring, a 16-bit accumulator over a
// short sum, and 16-bit partial sums. This says whether a pass should be searched for them.
[[nodiscard]] bool could_hide_cause(const Score& passed, const Standard& standard);
[[nodiscard]] std::optional<Diagnosis> hidden_cause(const Suspect& suspect);
[[nodiscard]] std::optional<Diagnosis> passing_narrow_partials(const Suspect& suspect);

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

}  // namespace shardiff
