#include <fmt/format.h>

#include <algorithm>

#include "formula.hpp"
#include "one_pass.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

std::optional<Diagnosis> averaged_within_groups(const Suspect& suspect) {
  return summed_within_groups(suspect, [&](const MeshAxis& group) {
    return suspect.problem.with(&AverageFormula::averaged_over, group.size);
  });
}

// Each rank against the mean of all but every rank's last `late` micro-batches, plus its own last
// ones times `own_weight`.
Parts parts_with_late_steps(const Suspect& suspect, Index late, double own_weight,
                            const Assumptions& assumptions) {
  const auto& shares = suspect.split.shares;
  std::vector<double> reduced(suspect.reference.length, 1);
  for (const auto& share : shares) std::fill_n(&reduced[share.range.end() - late], late, 0);
  const Problem own_terms = suspect.problem.with(
      {{suspect.role.needs.front(), suspect.problem.operands.at(suspect.role.needs.front())}});
  Parts parts;
  for (const auto& held : suspect.held.chunks) {
    const auto share = std::ranges::find(shares, held.rank, &Share::rank);
    if (share == shares.end()) return {};
    std::vector<double> weights = reduced;
    std::fill_n(&weights[share->range.end() - late], late, own_weight);
    auto part = suspect.own_part(held, own_terms.with(&AverageFormula::weights, weights)
                                           .reference(suspect.role.name, assumptions));
    if (!part) return {};
    parts.push_back(std::move(*part));
  }
  return parts;
}

std::optional<Diagnosis> added_after_reduction(const Suspect& suspect) {
  if (!suspect.split.summed) return std::nullopt;
  const Index steps = std::ranges::min(suspect.split.shares, {}, [](const Share& share) {
                        return share.range.size;
                      }).range.size;
  const auto ranks =
      static_cast<double>(suspect.problem.formula_as<AverageFormula>().averaged_over);
  for (Index late = 1; late < std::min(steps, kMostMicroBatches); ++late) {
    // The division by the number of ranks came with the reduction, or after all of it.
    for (const double own_weight : {ranks, 1.0}) {
      const auto score = suspect.fits_leniently([&](const Assumptions& assumptions) {
        return parts_with_late_steps(suspect, late, own_weight, assumptions);
      });
      if (!score) continue;
      return explained(score,
                       {Cause::missing_reduction,
                        fmt::format("each rank adds the last {} of its {} micro-batches after the "
                                    "sum across ranks, so no other rank has them",
                                    late, steps),
                        {{"late_micro_batches", static_cast<double>(late)}},
                        "Reduce after the last micro-batch's backward pass. Check where no_sync() "
                        "ends, and which step counts as the boundary of the accumulation."});
    }
  }
  return std::nullopt;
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
      .correct_forms = {measured_partial_sums, replayed_slices, from_one_pass,
                        fault_within_allowance, mixed_dtypes, narrow_slices},
      .faults = {kOutOfRange,
                 {averaged_within_groups, Cause::missing_reduction, Predicts::values},
                 {added_after_reduction, Cause::missing_reduction, Predicts::values},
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
