#include "formula.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

std::optional<Diagnosis> averaged_within_groups(const Suspect& suspect) {
  return summed_within_groups(suspect, [&](const MeshAxis& group) {
    return suspect.problem.with(&AverageFormula::averaged_over, group.size);
  });
}

std::optional<Diagnosis> averaged_narrowly(const Suspect& suspect) {
  if (!suspect.split.summed) return std::nullopt;
  return reduced_narrowly(suspect, [&](const Arithmetic& arithmetic) {
    return fits_as_narrow_sum(suspect, arithmetic, kLeftWithoutPartialsOfMean);
  });
}

}  // namespace

const Hypotheses& AverageFormula::hypotheses() const {
  static const Hypotheses ordered{
      .correct_forms = general_hypotheses().correct_forms,
      .faults = {kOutOfRange,
                 {averaged_within_groups, Cause::missing_reduction, Predicts::values},
                 kMisplacedShards,
                 kRoundedOperands,
                 kOneRankMiscounted,
                 kDroppedTerms,
                 kWrongScale,
                 kScaledShards,
                 {averaged_narrowly, Cause::low_precision_reduction, Predicts::noise},
                 kNarrowAccumulator,
                 kNoisyOperands},
      .hidden = general_hypotheses().hidden};
  return ordered;
}

}  // namespace shardiff
