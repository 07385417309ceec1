#pragma once

#include "shardiff/judge/options.hpp"
#include "shardiff/judge/side.hpp"

namespace shardiff {

// What one side's result is held to, and the most that correct code can be given beyond that.
struct Standard {
  Standard(const Side& side, const Role& role, Reference fp64, const JudgeOptions& options);

  Reference reference;  // under `assumed`
  Split split;
  Assumptions assumed;
  Arithmetic strict;
  Arithmetic lenient;  // with autocast's casts, tensor cores, and the most slices
  Shards shards;
  bool fp8_operands;
  // The most slices that split-K, or micro-batching, is believed to cut a rank's sum into.
  Index most_slices;
  Allowances allowances;

  [[nodiscard]] Subject subject_for(const Tensor& actual, const Arithmetic& arithmetic) const {
    return {actual, arithmetic, shards, allowances};
  }
  [[nodiscard]] Index own_terms() const {
    return reference.length / (split.summed ? std::ssize(split.shares) : 1);
  }
};

// The unit at which the tensor cores of Ada and Hopper truncate a sum of fp8 products.
inline constexpr double kFp8Truncation = 0x1p-14;

}  // namespace shardiff
