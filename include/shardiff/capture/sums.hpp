#pragma once

#include "shardiff/capture/graph.hpp"

// The sums of docs/capture-format.md, of a tensor that is at hand and has no twin.
namespace shardiff {

// Sets the value's shape, dtype, rows and columns. The graph keeps the memory.
void summarise_value(const Tensor& tensor, StepValue& value, StepGraph& graph);

// Of a matrix. The graph keeps the memory.
[[nodiscard]] Margins margins_of(const Tensor& matrix, StepGraph& graph);

// `start` has the parameter's first values, which give each element its key.
[[nodiscard]] EndSums end_sums_of(const Tensor& tensor, const Tensor& start);

// PyTorch's name for it.
[[nodiscard]] std::string torch_name(DType dtype);

}  // namespace shardiff
