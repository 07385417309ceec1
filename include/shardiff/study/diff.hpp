#pragma once

#include <string>

#include "shardiff/config/json.hpp"
#include "shardiff/numeric/text.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {

// Lines up reports, or sweep folders, by their settings.
[[nodiscard]] Report diff_reports(const Strings& paths);

// Each result's hashes, unsharded and sharded, in the report's order.
struct ResultHashes {
  std::string name;
  std::string unsharded;
  std::string sharded;
  auto operator<=>(const ResultHashes&) const = default;
};
[[nodiscard]] std::vector<ResultHashes> result_hashes(const Report& report);

[[nodiscard]] DifferingSettings differing_settings(const std::vector<Environment>& environments);

}  // namespace shardiff
