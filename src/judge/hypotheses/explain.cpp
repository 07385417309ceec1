#include "explain.hpp"

#include <algorithm>

#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/suspect.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

bool explains_clearly(const Excess& without, const Excess& with) {
  const auto mends = [](double before, double after, double share) {
    return before <= 1 || after <= share * before;
  };
  return mends(without.rms, with.rms, kMendedSigmas) &&
         mends(without.max, with.max, kMendedSigmas) &&
         mends(without.slope, with.slope, kMendedSlope);
}

Diagnosis closest_of_look_alikes(const Suspect& suspect, const Diagnosis& found, Cause cause) {
  const auto look_alike = suspect.problem.formula->hypotheses().look_alike;
  const auto rival = look_alike ? look_alike(suspect, cause) : std::nullopt;
  return rival && rival->score.rms < kClearlyCloser * found.score.rms ? *rival : found;
}

// The hypotheses that predict values, or all of them, within the noise of `suspect.lenient`.
std::optional<Diagnosis> first_that_fits(const Suspect& suspect, bool only_values) {
  auto table = suspect.problem.formula->hypotheses().faults;
  std::ranges::stable_partition(table, [&](const Hypothesis& entry) {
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

// These find their terms in the error itself, so they need not stand out from an allowance.
std::optional<Diagnosis> fault_within_allowance(const Suspect& suspect) {
  if (suspect.lenient.roundings == suspect.strict.roundings ||
      !suspect.fits_leniently(suspect.whole(suspect.problem)))
    return std::nullopt;
  auto found = one_rank_miscounted(suspect);
  return found ? found : dropped_terms(suspect);
}

const Hypotheses& general_hypotheses() {
  static const Hypotheses general{
      .correct_forms = {measured_partial_sums, replayed_slices, fault_within_allowance,
                        mixed_dtypes, narrow_slices},
      .faults = {kOutOfRange, kMissingReduction, kMisplacedShards, kRoundedOperands,
                 kOneRankMiscounted, kDroppedTerms, kWrongScale, kScaledShards, kNarrowReduction,
                 kNarrowAccumulator, kNoisyOperands},
      .hidden = {one_rank_miscounted}};
  return general;
}

const Hypotheses& Formula::hypotheses() const { return general_hypotheses(); }

bool could_hide_cause(const Score& passed, const Standard& standard) {
  const bool rounded_once = standard.reference.length > 0 && !standard.split.summed;
  return bytes_of(standard.strict.partial) < 4 &&
         (standard.strict.roundings >= kLongRing || passed.rms > kUsualRms ||
          (rounded_once && passed.inexact > kUsualInexact));
}

std::optional<Diagnosis> hidden_cause(const Suspect& suspect) {
  for (const Test test : suspect.problem.formula->hypotheses().hidden) {
    if (auto explanation = test(suspect)) return explanation;
  }
  return std::nullopt;
}

std::optional<Diagnosis> explain(Suspect& suspect) {
  for (const Test test : suspect.problem.formula->hypotheses().correct_forms) {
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
