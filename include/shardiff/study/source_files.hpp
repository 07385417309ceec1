#pragma once

#include <string>

#include "shardiff/config/json.hpp"
#include "shardiff/numeric/text.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {

// Adds the paths and hashes of the files that a report rests on.
void add_files(Report& report, const Strings& paths);

// Finds each of a report's files by its hash: where it was, beside the report, or among `given`.
[[nodiscard]] Strings locate_files(const Report& report, const std::string& report_path,
                                   const Strings& given);

// Of a comparison's folders. A report that does not say is from when no other part was read.
[[nodiscard]] bool reads_main_part_only(const Json& config);

}  // namespace shardiff
