#pragma once

#include "contents.hpp"
#include "shardiff/judge/diagnosis.hpp"

// What converting a checkpoint gets wrong. Each of these is named only if it gives the very bits,
// apart from a cast.
namespace shardiff {

// For tensors of different shapes: one is transposed, or padded.
[[nodiscard]] std::optional<Finding> reshaping_cause(const Tensor& expected, const Tensor& actual);

// One is the other, rounded to a narrower dtype.
[[nodiscard]] std::optional<Finding> cast_cause(const Tensor& expected, const Tensor& actual);

// The rows or columns are right, in another order. `is_particular` if it says which.
struct Reordering {
  Finding finding;
  bool is_particular = false;
};
[[nodiscard]] std::optional<Reordering> reordering_of(const Tensor& expected, const Tensor& actual);

// The actual tensor called `name` is another of the expected ones.
[[nodiscard]] std::optional<Finding> misplacing_cause(const std::string& name,
                                                      const TensorMap& expected,
                                                      const TensorMap& actual,
                                                      const ContentIndex& index);

}  // namespace shardiff
