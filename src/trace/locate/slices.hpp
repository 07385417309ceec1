#pragma once

#include "../context.hpp"

// A slice of a tensor is all of it that has one index in some dimension: a row, a column, an
// expert. Their sums at the start show which slices of a parameter each rank holds.
namespace shardiff {

struct SliceMap {
  std::size_t dim = 0;
  std::vector<Index> indices;  // in the whole, of each of the shard's slices; -1 for padding
};

// Nothing unless the piece is cut in exactly one dimension, and its slices can be told apart.
[[nodiscard]] std::optional<SliceMap> locate_shard(const Margins& whole, const Margins& piece);

// The sums along a dimension that no rank cuts, of all pieces together. Empty if some rank does.
[[nodiscard]] std::vector<double> joined_margin(const Whole& whole, const Shape& shape,
                                                std::size_t dim);

[[nodiscard]] Selection selected_slices(const StepGraph& reference, const Shape& shape,
                                        std::size_t dim, const std::set<Index>& indices);

// Sets the ranks, rows and columns of a wrong gradient or update. Returns the factor on the wrong
// slices, or on their change in an update, if that is all that differs.
std::optional<double> narrow_down(const DiagnosisContext& context, const EndComparison& end,
                                  StepFault& fault);

}  // namespace shardiff
