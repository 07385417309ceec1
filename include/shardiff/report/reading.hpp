#pragma once

#include <functional>
#include <string>

#include "shardiff/numeric/text.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {

// Calls `use` with each report in a JSON file, a JSON Lines file or a sweep's folder.
void for_each_report(const std::string& path, const std::function<void(const Report&)>& use);
[[nodiscard]] Report read_one_report(const std::string& path);
[[nodiscard]] Strings result_files(const std::string& folder);

}  // namespace shardiff
