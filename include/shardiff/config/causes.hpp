#pragma once

#include "shardiff/config/vocabulary.hpp"

// The verdicts, and the causes that lead to them.
namespace shardiff {

// From best to worst.
enum class Verdict : std::uint8_t {
  identical,
  rounding,
  inconclusive,
  precision_loss,
  overflow,
  defect
};
template <>
inline Strings spellings<Verdict>() {
  return {"identical", "rounding", "inconclusive", "precision-loss", "overflow", "defect"};
}
[[nodiscard]] constexpr bool is_fault(Verdict verdict) { return verdict > Verdict::inconclusive; }
[[nodiscard]] constexpr bool is_pass(Verdict verdict) { return verdict <= Verdict::rounding; }

// causes.cpp has a row for each.
enum class Cause : std::uint8_t {
  gemm_algorithm,
  split_sum,
  reduction_order,
  cast_placement,
  narrow_partials,
  inherited,
  low_precision_operands,
  low_precision_accumulation,
  low_precision_reduction,
  out_of_range,
  missing_reduction,
  wrong_scale,
  bias_per_rank,
  shard_order,
  duplicate_shard,
  aliased_weight,
  local_statistics,
  wrong_epsilon,
  double_count,
  dropped_terms,
  replicas_disagree,
  inputs_differ,
  token_weights,
  wrong_update,
  near_tie,
  wrong_positions,
  wrong_mask,
  head_mapping,
  padding,
  missing_wait,
  duplicate_data,
  nondeterministic,
  miscompiled,
  wrong_temperature,
  truncated_distribution,
  rounded_table,
};
template <>
Strings spellings<Cause>();

[[nodiscard]] Verdict verdict_of(Cause cause);
// What to change: for every fault, and for the one kind of rounding that can be turned off.
[[nodiscard]] std::string_view remedy_for(Cause cause);

// What a cause rests on: it predicts the values, or it only permits more noise.
enum class Basis : std::uint8_t { recomputed, allowed };
template <>
inline Strings spellings<Basis>() {
  return {"recomputed", "allowed"};
}

}  // namespace shardiff
