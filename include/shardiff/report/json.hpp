#pragma once

#include "shardiff/report/report.hpp"

// The edge at which a report is JSON, as docs/report.schema.json defines it.
namespace shardiff {

[[nodiscard]] Json report_json(Report report);

// Takes a report of this schema or an earlier one. `source` names it in errors.
[[nodiscard]] Report report_from(const Json& json, const std::string& source);

}  // namespace shardiff
