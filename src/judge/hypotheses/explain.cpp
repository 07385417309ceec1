#include <algorithm>
#include <array>

#include "shardiff/judge/hypotheses.hpp"
#include "shardiff/judge/suspect.hpp"

namespace shardiff {
namespace {

using Hypothesis = std::optional<Diagnosis> (*)(const Suspect& suspect);

// A hypothesis either predicts other values, or only allows more noise. Rounded operands are
// values that --allow tf32 adds noise for.
enum class Predicts : std::uint8_t { values, operands, noise };

struct TableEntry {
  Hypothesis test;
  std::optional<Cause> cause;
  Predicts predicts;
};

// These find their terms in the error itself, so they need not stand out from an allowance.
std::optional<Diagnosis> fault_within_allowance(const Suspect& suspect) {
  if (suspect.lenient.roundings == suspect.strict.roundings ||
      !suspect.fits_leniently(suspect.whole(suspect.problem)))
    return std::nullopt;
  auto found = one_rank_miscounted(suspect);
  return found ? found : dropped_terms(suspect);
}

// Correct forms, and the faults that the last two would cover. Nothing is tried earlier.
constexpr std::array<Hypothesis, 9> kFirstHypotheses{
    measured_partial_sums,  truncating_tensor_cores, flushed_subnormals,
    rounded_before_bias,    replayed_accumulator,    replayed_slices,
    fault_within_allowance, other_cast_placement,    narrow_slices};

// The order matters: a hypothesis that predicts each value comes before one with a free parameter
// or a wide allowance, which could fit by accident.
constexpr std::array<TableEntry, 26> kHypotheses{{
    {out_of_range, Cause::out_of_range, Predicts::noise},
    {missing_reduction, Cause::missing_reduction, Predicts::values},
    {local_statistics, Cause::local_statistics, Predicts::values},
    {miscounted_gradients, Cause::double_count, Predicts::values},
    {rounded_tensor_norms, {}, Predicts::noise},
    {bias_per_rank, Cause::bias_per_rank, Predicts::values},
    {misplaced_shards, Cause::shard_order, Predicts::values},
    {rounded_operands, Cause::low_precision_operands, Predicts::operands},
    {rounded_statistic, Cause::low_precision_accumulation, Predicts::values},
    {one_rank_miscounted, Cause::missing_reduction, Predicts::values},
    {dropped_terms, Cause::dropped_terms, Predicts::values},
    {other_variance, {}, Predicts::values},
    {customary_epsilon, Cause::wrong_epsilon, Predicts::values},
    {long_running_norm, Cause::low_precision_accumulation, Predicts::noise},
    {fp8_accumulator, {}, Predicts::noise},
    {wrong_scale, Cause::wrong_scale, Predicts::values},
    {miscounted_bias, {}, Predicts::values},
    {fitted_epsilon, Cause::wrong_epsilon, Predicts::values},
    {scaled_shards, {}, Predicts::values},
    {row_factors, {}, Predicts::values},
    {autocast_layer, {}, Predicts::noise},
    {narrow_reduction, Cause::low_precision_reduction, Predicts::noise},
    {narrow_accumulator, Cause::low_precision_accumulation, Predicts::noise},
    {follows_narrow_statistics, {}, Predicts::noise},
    {noisy_operands, Cause::low_precision_operands, Predicts::noise},
    {follows_own_norm, {}, Predicts::noise},
}};

constexpr Index kLongRing = 32;

// A result that only just fails passes again under nearly any small change. A cause must bring
// each test that failed well inside its limit, or well below where it was.
bool explains_clearly(const Excess& without, const Excess& with) {
  const auto mends = [](double before, double after, double share) {
    return before <= 1 || after <= share * before;
  };
  return mends(without.rms, with.rms, 0.7) && mends(without.max, with.max, 0.7) &&
         mends(without.slope, with.slope, 0.5);
}

// Another epsilon is nearly one factor where the rows' variances are alike. So is a repeated bias,
// where values are alike. The account that leaves clearly less wins.
Diagnosis closest_of_look_alikes(const Suspect& suspect, const Diagnosis& found, Cause cause) {
  // In one or two rows, an epsilon and a factor are the same thing.
  if (is_norm(*suspect.problem.formula) && suspect.reference.distinct_statistics < 3) return found;
  std::optional<Diagnosis> rival;
  if (cause == Cause::wrong_scale) rival = fitted_epsilon(suspect);
  if (cause == Cause::wrong_epsilon || cause == Cause::bias_per_rank) rival = wrong_scale(suspect);
  return rival && rival->score.rms < 0.95 * found.score.rms ? *rival : found;
}

// The hypotheses that predict values, or all of them, within the noise of `suspect.lenient`.
std::optional<Diagnosis> first_that_fits(const Suspect& suspect, bool only_values) {
  auto table = kHypotheses;
  std::ranges::stable_partition(table, [&](const TableEntry& entry) {
    return entry.cause && suspect.known.contains(*entry.cause);
  });
  // If the allowance alone is enough, a fault of any tiny size would seem to fit as well.
  const bool fits_without_fault =
      suspect.fits_leniently(suspect.whole(suspect.problem)).has_value();
  for (const auto& entry : table) {
    const bool allowed = entry.predicts == Predicts::operands && suspect.lenient.operand_unit > 0;
    const bool predicts = entry.predicts != Predicts::noise && !allowed;
    if (predicts ? fits_without_fault : only_values) continue;
    auto explanation = entry.test(suspect);
    if (!explanation) continue;
    if (!predicts || !explanation->finding) return explanation;
    if (explains_clearly(suspect.failed.excess, explanation->score.excess))
      return closest_of_look_alikes(suspect, *explanation, explanation->finding->cause);
  }
  return std::nullopt;
}

}  // namespace

bool could_hide_cause(const Score& passed, const Standard& standard) {
  constexpr double kUsualRms = 0.62;  // correct 16-bit sums stay below this
  // One rounding of an fp32 sum misses the nearest value far more rarely.
  constexpr double kUsualInexact = 0.15;
  const bool rounded_once = standard.reference.length > 0 && !standard.split.summed;
  return bytes_of(standard.strict.partial) < 4 &&
         (standard.strict.roundings >= kLongRing || passed.rms > kUsualRms ||
          (rounded_once && passed.inexact > kUsualInexact));
}

std::optional<Diagnosis> hidden_cause(const Suspect& suspect) {
  for (const Hypothesis test :
       {one_rank_miscounted, replayed_accumulator, passing_narrow_partials}) {
    if (auto explanation = test(suspect)) return explanation;
  }
  return std::nullopt;
}

std::optional<Diagnosis> explain(Suspect& suspect) {
  for (const Hypothesis test : kFirstHypotheses) {
    if (auto explanation = test(suspect)) return explanation;
  }
  if (auto explanation = first_that_fits(suspect, false)) return explanation;
  // The error lies within the widest allowance, and is not spread as that predicts. Without the
  // allowance, a fault of this size can be told from none.
  const Arithmetic widest = suspect.lenient;
  suspect.lenient.partial = suspect.strict.partial;
  suspect.lenient.roundings = suspect.strict.roundings;
  return suspect.lenient == widest ? std::nullopt : first_that_fits(suspect, true);
}

}  // namespace shardiff
