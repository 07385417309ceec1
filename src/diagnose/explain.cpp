#include <algorithm>
#include <array>

#include "shardiff/diagnose/hypotheses.hpp"
#include "shardiff/diagnose/suspect.hpp"

namespace shardiff {
namespace {

using Hypothesis = std::optional<Explanation> (*)(const Suspect& suspect);

// A hypothesis either predicts other values, or only allows more noise. Rounded operands are
// values that --allow tf32 adds noise for.
enum class Predicts : std::uint8_t { values, operands, noise };

struct TableEntry {
  Hypothesis test;
  std::optional<Cause> cause;
  Predicts predicts;
};

// Correct forms, and the one fault that the last of them would cover. Nothing is tried earlier.
constexpr std::array<Hypothesis, 5> kFirstHypotheses{measured_partial_sums, truncating_tensor_cores,
                                                     other_cast_placement, replayed_accumulator,
                                                     narrow_slices};

// The order matters: a hypothesis that predicts each value comes before one with a free parameter
// or a wide allowance, which could fit by accident.
constexpr std::array<TableEntry, 25> kHypotheses{{
    {out_of_range, Cause::out_of_range, Predicts::noise},
    {missing_reduction, Cause::missing_reduction, Predicts::values},
    {local_statistics, Cause::local_statistics, Predicts::values},
    {miscounted_gradients, Cause::double_count, Predicts::values},
    {rounded_tensor_norms, {}, Predicts::noise},
    {bias_per_rank, Cause::bias_per_rank, Predicts::values},
    {misplaced_shards, Cause::shard_order, Predicts::values},
    {rounded_operands, Cause::low_precision_operands, Predicts::operands},
    {rounded_statistic, Cause::low_precision_accumulation, Predicts::values},
    {dropped_terms, {}, Predicts::values},
    {other_variance, {}, Predicts::values},
    {customary_epsilon, Cause::wrong_epsilon, Predicts::values},
    {long_running_norm, Cause::low_precision_accumulation, Predicts::noise},
    {one_rank_miscounted, Cause::missing_reduction, Predicts::values},
    {fp8_accumulator, {}, Predicts::noise},
    {wrong_scale, Cause::wrong_scale, Predicts::values},
    {miscounted_bias, {}, Predicts::values},
    {fitted_epsilon, Cause::wrong_epsilon, Predicts::values},

    {row_factors, {}, Predicts::values},
    {autocast_layer, {}, Predicts::noise},
    {narrow_reduction, Cause::low_precision_reduction, Predicts::noise},
    {narrow_accumulator, Cause::low_precision_accumulation, Predicts::noise},
    {follows_narrow_statistics, {}, Predicts::noise},
    {noisy_operands, Cause::low_precision_operands, Predicts::noise},
    {follows_own_norm, {}, Predicts::noise},
}};

constexpr Index kLongRing = 32;

}  // namespace

bool could_hide_fault(const Score& passed, const Arithmetic& strict) {
  constexpr double kUsualRms = 0.62;  // correct 16-bit sums stay below this
  return bytes_of(strict.partial) < 4 && (strict.roundings >= kLongRing || passed.rms > kUsualRms);
}

std::optional<Explanation> hidden_fault(const Suspect& suspect) {
  auto found = suspect.strict.roundings >= kLongRing ? one_rank_miscounted(suspect) : std::nullopt;
  return found ? found : replayed_accumulator(suspect);
}

std::optional<Explanation> explain(const Suspect& suspect) {
  for (const Hypothesis test : kFirstHypotheses) {
    if (auto explanation = test(suspect)) return explanation;
  }
  auto table = kHypotheses;
  std::ranges::stable_partition(table, [&](const TableEntry& entry) {
    return entry.cause && suspect.known.contains(*entry.cause);
  });
  std::optional<bool> fits_without_fault;
  for (const auto& entry : table) {
    const bool allowed = entry.predicts == Predicts::operands && suspect.lenient.operand_unit > 0;
    if (entry.predicts != Predicts::noise && !allowed) {
      // If the allowance alone is enough, a fault of any tiny size would seem to fit as well.
      if (!fits_without_fault)
        fits_without_fault = suspect.fits_leniently(suspect.whole(suspect.problem)).has_value();
      if (*fits_without_fault) continue;
    }
    if (auto explanation = entry.test(suspect)) return explanation;
  }
  return std::nullopt;
}

}  // namespace shardiff
