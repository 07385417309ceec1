#pragma once

#include <string_view>

#include "shardiff/config/vocabulary.hpp"

namespace shardiff {

// What to change, for a fault. Empty for rounding.
[[nodiscard]] std::string_view remedy_for(Cause cause);

}  // namespace shardiff
