#pragma once

#include "shardiff/config/json.hpp"
#include "shardiff/numeric/text.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {

[[nodiscard]] Report compare_report(const Strings& files, const Json& config);

}  // namespace shardiff
