#pragma once

#include "shardiff/judge/compare.hpp"

// What compare says beside its verdict.
namespace shardiff {

// Tensors that are equal, or share storage, on one side only.
void note_aliases(const TensorFile& expected, const TensorFile& actual, Comparison& comparison);
void note_numbers(const TensorFile& expected, const TensorFile& actual,
                  const CompareOptions& options, Strings& notes);
void note_nan(Comparison& comparison);

}  // namespace shardiff
