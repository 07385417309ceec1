#pragma once

#include <string>

#include "shardiff/config/json.hpp"

namespace shardiff {

// The size settings of a published model's MLP for an operator: column-linear is its up
// projection and row-linear its down projection.
[[nodiscard]] Json model_sizes(const std::string& model, const std::string& op);

}  // namespace shardiff
