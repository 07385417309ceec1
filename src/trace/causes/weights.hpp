#pragma once

#include <optional>
#include <vector>

namespace shardiff {

// The weights with which the terms add up to the result, within `tolerance`. Nothing if none do,
// if one term is a mix of the others, or if the vectors are so short that some always would.
[[nodiscard]] std::optional<std::vector<double>> exact_weights(
    std::vector<std::vector<double>> terms, std::vector<double> result, double tolerance);

}  // namespace shardiff
