#include <algorithm>
#include <array>

#include "shardiff/diagnose/suspect.hpp"

namespace shardiff {
namespace {

// A hypothesis either predicts other values, or only allows more noise.
enum class Predicts : std::uint8_t { values, noise };

struct TableEntry {
  Hypothesis test;
  std::optional<Cause> cause;
  Predicts predicts;
};

// The order matters: correct forms come before faults, and a hypothesis that predicts each value
// comes before one with a free parameter or a wide allowance, which could fit by accident.
constexpr std::array<TableEntry, 25> kHypotheses{{
    {measured_partial_sums, {}, Predicts::noise},
    {truncating_tensor_cores, {}, Predicts::noise},
    {other_cast_placement, {}, Predicts::noise},
    {replayed_accumulator, {}, Predicts::noise},
    {narrow_slices, {}, Predicts::noise},
    {out_of_range, Cause::out_of_range, Predicts::noise},
    {missing_reduction, Cause::missing_reduction, Predicts::values},
    {local_statistics, Cause::local_statistics, Predicts::values},
    {miscounted_gradients, Cause::double_count, Predicts::values},
    {rounded_tensor_norms, {}, Predicts::noise},
    {bias_per_rank, Cause::bias_per_rank, Predicts::values},
    {misplaced_shards, Cause::shard_order, Predicts::values},
    {rounded_operands, Cause::low_precision_operands, Predicts::values},
    {dropped_terms, {}, Predicts::values},
    {other_variance, {}, Predicts::values},
    {customary_epsilon, Cause::wrong_epsilon, Predicts::values},
    {long_running_norm, Cause::low_precision_accumulation, Predicts::noise},
    {one_rank_miscounted, Cause::missing_reduction, Predicts::values},
    {fp8_accumulator, {}, Predicts::noise},
    {wrong_scale, Cause::wrong_scale, Predicts::values},
    {fitted_epsilon, Cause::wrong_epsilon, Predicts::values},

    {narrow_reduction, Cause::low_precision_reduction, Predicts::noise},
    {narrow_accumulator, Cause::low_precision_accumulation, Predicts::noise},
    {noisy_operands, Cause::low_precision_operands, Predicts::noise},
    {follows_own_norm, {}, Predicts::noise},
}};
constexpr Index kAlwaysFirst = 5;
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
  auto table = kHypotheses;
  std::stable_partition(table.begin() + kAlwaysFirst, table.end(), [&](const TableEntry& entry) {
    return entry.cause && std::ranges::count(suspect.known, *entry.cause) > 0;
  });
  std::optional<bool> fits_without_fault;
  for (const auto& entry : table) {
    if (entry.predicts == Predicts::values) {
      // If the allowance alone is enough, a fault of any tiny size would seem to fit as well.
      if (!fits_without_fault)
        fits_without_fault = suspect.fits_leniently(suspect.whole(suspect.problem)).has_value();
      if (*fits_without_fault &&
          (entry.test != rounded_operands || suspect.lenient.operand_unit == 0))
        continue;
    }
    if (auto explanation = entry.test(suspect)) return explanation;
  }
  return std::nullopt;
}

}  // namespace shardiff
