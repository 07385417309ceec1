#pragma once

#include <string>

#include "shardiff/config/json.hpp"
#include "shardiff/numeric/text.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {

// Runs a report again. `overrides` may name another backend or libraries, and `files` says
// where the report's files are now.
[[nodiscard]] Report replay(const std::string& path, const Json& overrides, const Strings& files);

}  // namespace shardiff
