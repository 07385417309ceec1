#pragma once

#include <optional>

#include "shardiff/judge/judgement.hpp"
#include "shardiff/judge/suspect.hpp"

// The hypotheses that fit any result, and how a formula puts them in order with its own.
namespace shardiff {

// Gives nothing if the account does not fit.
using Test = std::optional<Diagnosis> (*)(const Suspect& suspect);

// A hypothesis either predicts other values, or only allows more noise. `operands` counts as
// `values`, or as `noise` under --allow tf32.
enum class Predicts : std::uint8_t { values, operands, noise };

struct Hypothesis {
  Test test;
  std::optional<Cause> cause;  // if an earlier result of the layer had it, this is tried first
  Predicts predicts;
};

using ValuesByRank = std::map<Index, double>;

// Why a result's bits differ when both sides are right, as far as its split shows.
[[nodiscard]] Finding why_sums_differ(const Side& sharded, const Role& result,
                                      const TensorJudgement& tensor);

// A formula's accounts of a result that failed the strict model. The first that fits is taken.
struct Hypotheses {
  // Ways of computing that are right, and the faults that their allowances would cover.
  std::vector<Test> correct_forms;
  // One that predicts each value comes before one with a free parameter or a wide allowance, which
  // could fit by accident.
  std::vector<Hypothesis> faults;
  // Causes that the strict model can pass, such as a rank that is lost in a long 16-bit ring.
  std::vector<Test> hidden{};
  // Tests the rival of a cause that was found, if it has one. The one that leaves less is named.
  std::optional<Diagnosis> (*look_alike)(const Suspect& suspect, Cause found) = nullptr;
  Finding (*why_bits_differ)(const Side& sharded, const Role& result,
                             const TensorJudgement& tensor) = why_sums_differ;
  // Tried before the general causes of an operand that is not the same on both sides.
  std::optional<Finding> (*why_operand_differs)(const Side& unsharded, const Side& sharded,
                                                const Role& operand) = nullptr;

  // For results that follow one number on each rank, so that a fault in that number is diagnosed
  // once: whether the suspect fits these numbers, and the numbers that it would fit.
  std::optional<Score> (*fits_followed)(const Suspect& suspect,
                                        const ValuesByRank& values) = nullptr;
  ValuesByRank (*implied_followed)(const Suspect& suspect) = nullptr;
};

// Correct forms.
std::optional<Diagnosis> measured_partial_sums(const Suspect& suspect);
std::optional<Diagnosis> rounded_before_addend(const Suspect& suspect);
std::optional<Diagnosis> replayed_slices(const Suspect& suspect);
std::optional<Diagnosis> fault_within_allowance(const Suspect& suspect);
std::optional<Diagnosis> mixed_dtypes(const Suspect& suspect);
std::optional<Diagnosis> narrow_slices(const Suspect& suspect);

// Faults.
std::optional<Diagnosis> out_of_range(const Suspect& suspect);
std::optional<Diagnosis> missing_reduction(const Suspect& suspect);
std::optional<Diagnosis> misplaced_shards(const Suspect& suspect);
std::optional<Diagnosis> rounded_operands(const Suspect& suspect);
std::optional<Diagnosis> one_rank_miscounted(const Suspect& suspect);
std::optional<Diagnosis> dropped_terms(const Suspect& suspect);
std::optional<Diagnosis> wrong_scale(const Suspect& suspect);
std::optional<Diagnosis> miscounted_addend(const Suspect& suspect);
std::optional<Diagnosis> scaled_shards(const Suspect& suspect);
std::optional<Diagnosis> narrow_reduction(const Suspect& suspect);
std::optional<Diagnosis> narrow_accumulator(const Suspect& suspect);
std::optional<Diagnosis> noisy_operands(const Suspect& suspect);
// Fits the numbers that the side saved for the result that the suspect follows.
std::optional<Diagnosis> follows_saved_values(const Suspect& suspect);
// For a result that passed, and whose terms are not rounded themselves.
std::optional<Diagnosis> passing_narrow_partials(const Suspect& suspect);

inline constexpr Hypothesis kOutOfRange{out_of_range, Cause::out_of_range, Predicts::noise};
inline constexpr Hypothesis kMissingReduction{missing_reduction, Cause::missing_reduction,
                                              Predicts::values};
inline constexpr Hypothesis kMisplacedShards{misplaced_shards, Cause::shard_order,
                                             Predicts::values};
inline constexpr Hypothesis kRoundedOperands{rounded_operands, Cause::low_precision_operands,
                                             Predicts::operands};
inline constexpr Hypothesis kOneRankMiscounted{one_rank_miscounted, Cause::missing_reduction,
                                               Predicts::values};
inline constexpr Hypothesis kDroppedTerms{dropped_terms, Cause::dropped_terms, Predicts::values};
inline constexpr Hypothesis kWrongScale{wrong_scale, Cause::wrong_scale, Predicts::values};
inline constexpr Hypothesis kMiscountedAddend{miscounted_addend, {}, Predicts::values};
inline constexpr Hypothesis kScaledShards{scaled_shards, {}, Predicts::values};
inline constexpr Hypothesis kNarrowReduction{narrow_reduction, Cause::low_precision_reduction,
                                             Predicts::noise};
inline constexpr Hypothesis kNarrowAccumulator{narrow_accumulator,
                                               Cause::low_precision_accumulation, Predicts::noise};
inline constexpr Hypothesis kNoisyOperands{noisy_operands, Cause::low_precision_operands,
                                           Predicts::noise};

// All of the above that need no addend, for a formula with no hypotheses of its own.
[[nodiscard]] const Hypotheses& general_hypotheses();

}  // namespace shardiff
