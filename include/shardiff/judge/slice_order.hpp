#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/numeric/tensor.hpp"

// Recognises a tensor whose rows, columns or other slices are another's in a new order. The hashes
// are of the values in fp32.
namespace shardiff {

// The same for the same values in any order.
[[nodiscard]] std::uint64_t unordered_hash(const Tensor& tensor);

// A hash of each slice along `dim`, which does not depend on where that slice lies.
[[nodiscard]] std::vector<std::uint64_t> slice_hashes(const Tensor& tensor, int dim);

// Which of the expected slices the actual ones are, such as "8-15, 0-7". Nothing if one is new.
[[nodiscard]] std::optional<std::string> order_of_slices(const std::vector<std::uint64_t>& expected,
                                                         const std::vector<std::uint64_t>& actual,
                                                         std::size_t most_runs);

}  // namespace shardiff
