#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "shardiff/config/styles.hpp"
#include "shardiff/numeric/text.hpp"

// The words that flags and reports use. Each enumeration lists its spellings in its own order.
namespace shardiff {

template <class Enum>
Strings spellings();

// The position of `text` among `words`, whatever its case and with _ for -.
[[nodiscard]] std::size_t choose_word(std::string_view text, const Strings& words);

template <class Enum>
[[nodiscard]] std::string word_for(Enum value) {
  static const Strings words = spellings<Enum>();
  return words[static_cast<std::size_t>(value)];
}

template <class Enum>
[[nodiscard]] Enum parse_word(std::string_view text) {
  return static_cast<Enum>(choose_word(text, spellings<Enum>()));
}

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

// Grouped by verdict, in the same order.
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
};
template <>
inline Strings spellings<Cause>() {
  return {"gemm-algorithm",
          "split-sum",
          "reduction-order",
          "cast-placement",
          "narrow-partials",
          "inherited",
          "low-precision-operands",
          "low-precision-accumulation",
          "low-precision-reduction",
          "out-of-range",
          "missing-reduction",
          "wrong-scale",
          "bias-per-rank",
          "shard-order",
          "duplicate-shard",
          "aliased-weight",
          "local-statistics",
          "wrong-epsilon",
          "double-count",
          "dropped-terms",
          "replicas-disagree",
          "inputs-differ"};
}
[[nodiscard]] constexpr Verdict verdict_of(Cause cause) {
  if (cause <= Cause::inherited) return Verdict::rounding;
  if (cause < Cause::out_of_range) return Verdict::precision_loss;
  return cause == Cause::out_of_range ? Verdict::overflow : Verdict::defect;
}

// What a cause rests on: it predicts the values, or it only permits more noise.
enum class Basis : std::uint8_t { recomputed, allowed };
template <>
inline Strings spellings<Basis>() {
  return {"recomputed", "allowed"};
}

enum class FailOn : std::uint8_t { verdict, tolerance, bits };
template <>
inline Strings spellings<FailOn>() {
  return {"verdict", "tolerance", "bits"};
}

enum class Data : std::uint8_t { normal, uniform, xavier, outliers, constant, integers };
template <>
inline Strings spellings<Data>() {
  return {"normal", "uniform", "xavier", "outliers", "constant", "integers"};
}

enum class BiasMode : std::uint8_t { fused, separate, rank0, none };
template <>
inline Strings spellings<BiasMode>() {
  return {"fused", "separate", "rank0", "none"};
}

// How the partial results of a split-K GEMM are added. The first three are cuBLASLt's.
enum class SplitScheme : std::uint8_t { compute_type, output_type, in_place };
template <>
inline Strings spellings<SplitScheme>() {
  return {"compute-type", "output-type", "in-place"};
}

enum class Remainder : std::uint8_t { last, first };
template <>
inline Strings spellings<Remainder>() {
  return {"last", "first"};
}

enum class ReduceOrder : std::uint8_t { ring, tree, sequential, pairwise };
template <>
inline Strings spellings<ReduceOrder>() {
  return {"ring", "tree", "sequential", "pairwise"};
}

enum class Collective : std::uint8_t { in_process, mpi, nccl };
template <>
inline Strings spellings<Collective>() {
  return {"in-process", "mpi", "nccl"};
}

template <>
inline Strings spellings<NormStyle>() {
  return {"torch", "apex", "llama"};
}

enum class NormSplit : std::uint8_t { tokens, hidden };
template <>
inline Strings spellings<NormSplit>() {
  return {"tokens", "hidden"};
}

enum class NormKind : std::uint8_t { layernorm, rmsnorm };
template <>
inline Strings spellings<NormKind>() {
  return {"layernorm", "rmsnorm"};
}

enum class ClipStyle : std::uint8_t { torch, megatron };
template <>
inline Strings spellings<ClipStyle>() {
  return {"torch", "megatron"};
}

template <>
inline Strings spellings<NormType>() {
  return {"1", "2", "inf"};
}

enum class RemedySearch : std::uint8_t { automatic, always, never };
template <>
inline Strings spellings<RemedySearch>() {
  return {"auto", "always", "never"};
}

}  // namespace shardiff
