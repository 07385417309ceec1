#pragma once

#include <vector>

#include "shardiff/backend/cpu/openblas.hpp"

namespace shardiff {

// Adds the squares of a product's terms to `sums`, to four digits or more. May overwrite the
// factors.
void add_squared_terms(const BlasProduct& product, std::vector<double>& left,
                       std::vector<double>& right, std::vector<double>& sums);

}  // namespace shardiff
