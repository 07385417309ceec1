#pragma once

#include "shardiff/config/json.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {

[[nodiscard]] Json compare_report(const Strings& files, const Json& config);

}  // namespace shardiff
