#pragma once

#include <string_view>

#include "shardiff/config/vocabulary.hpp"

namespace shardiff {

// What to change: for every fault, and for the one kind of rounding that can be turned off.
[[nodiscard]] std::string_view remedy_for(Cause cause);

}  // namespace shardiff
