#include "shardiff/report/report.hpp"

#include <pwd.h>

#include <algorithm>

#include "shardiff/ops/registry.hpp"
#include "shardiff/report/privacy.hpp"

namespace shardiff {

std::string shardiff_version() { return SHARDIFF_VERSION; }

Json new_report(std::string_view command, Json config, const Environment& environment) {
  // Libraries are named by their versions. A report must never make a replay load or run a file.
  for (const char* key : kLibraryKeys) config.erase(key);
  if (config.contains("inputs")) config["inputs"] = public_path(config["inputs"]);
  Json facts = {{"shardiff", shardiff_version()}};
  for (const auto& [key, value] : environment) facts[key] = value;
  return {{"schema", kSchemaVersion},
          {"command", command},
          {"argv", Json::array()},
          {"config", std::move(config)},
          {"environment", std::move(facts)}};
}

void set_arguments(Json& report, const Strings& arguments) {
  Json& argv = report["argv"] = Json::array();
  for (const auto& argument : arguments) {
    const auto value = argument.starts_with("--") ? argument.find('=') + 1 : 0;
    argv.push_back(argument.substr(0, value) + public_path(argument.substr(value)));
  }
}

void add_notes(Json& report, const Strings& notes) {
  if (!report.contains("notes")) report["notes"] = Json::array();
  for (const auto& note : notes) {
    if (std::ranges::count(report["notes"], Json(note)) == 0) report["notes"].push_back(note);
  }
}

}  // namespace shardiff
