#include "shardiff/report/report.hpp"

#include <algorithm>

#include "shardiff/report/privacy.hpp"

namespace shardiff {

std::string shardiff_version() { return SHARDIFF_VERSION; }

std::vector<const TensorEntry*> Report::tensors() const {
  std::vector<const TensorEntry*> all;
  const auto add = [&](const auto* kind) {
    for (std::size_t i = 0; kind && i < kind->tensors.size(); ++i) all.push_back(&kind->tensors[i]);
  };
  add(as<JudgedBody>());
  add(as<ComparedBody>());
  return all;
}

Report new_report(std::string_view command, Json config, const Environment& environment) {
  // Libraries are named by their versions. A report must never make a replay load or run a file.
  for (const char* key : kLibraryKeys) config.erase(key);
  if (config.contains("inputs")) config["inputs"] = public_path(config["inputs"]);
  Report report{.command = std::string(command),
                .config = std::move(config),
                .environment = {{"shardiff", shardiff_version()}}};
  for (const auto& [key, value] : environment) entry_for(report.environment, key) = value;
  return report;
}

void set_arguments(Report& report, const Strings& arguments) {
  report.argv.clear();
  for (const auto& argument : arguments) {
    const auto value = argument.starts_with("--") ? argument.find('=') + 1 : 0;
    report.argv.push_back(argument.substr(0, value) + public_path(argument.substr(value)));
  }
}

void add_notes(Report& report, const Strings& notes) {
  for (const auto& note : notes) {
    if (std::ranges::count(report.notes, note) == 0) report.notes.push_back(note);
  }
}

}  // namespace shardiff
