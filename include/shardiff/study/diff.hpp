#pragma once

#include <string>

#include "shardiff/config/json.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {

// Lines up reports, or sweep folders, by their settings.
[[nodiscard]] Json diff_reports(const Strings& paths);

// Each result's hashes, unsharded and sharded, in the report's order.
struct ResultHashes {
  std::string name;
  std::string unsharded;
  std::string sharded;
  auto operator<=>(const ResultHashes&) const = default;
};
[[nodiscard]] std::vector<ResultHashes> result_hashes(const Json& report);

// The settings that are not the same in all, each with its value in every environment.
[[nodiscard]] Json differing_settings(const std::vector<Json>& environments);

}  // namespace shardiff
