#include "shardiff/report/reading.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "shardiff/io/mapped_file.hpp"
#include "shardiff/io/text_file.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {
namespace {

Json checked_report(Json report, const std::string& source) {
  const bool whole = report.is_object() && report.value("schema", Json()).is_number_integer() &&
                     report.value("command", Json()).is_string() &&
                     report.value("verdict", Json()).is_string() &&
                     report.value("config", Json()).is_object();
  if (!whole) throw InputError("{} is not a shardiff report. Write one with --json FILE", source);
  if (report["schema"] > kSchemaVersion) {
    throw InputError("{} has schema {}, and this shardiff reads up to {}. Use a newer one", source,
                     json_text(report["schema"]), kSchemaVersion);
  }
  return report;
}

// A sweep that was killed may have left its last line unfinished.
void read_lines(const std::string& path, bool from_sweep,
                const std::function<void(const Json&)>& use) {
  std::ifstream file(path);
  Index number = 0;
  for (std::string line; std::getline(file, line) && !(from_sweep && file.eof());) {
    const auto source = fmt::format("{}, line {},", path, ++number);
    if (!trimmed(line).empty()) use(checked_report(parse_json(line, source), source));
  }
}

bool has_one_report_a_line(const std::string& path) {
  if (!std::filesystem::is_regular_file(path)) return false;
  const Bytes bytes = map_file(path);
  const std::string_view first = trimmed(bytes.text().substr(0, bytes.text().find('\n')));
  return first.ends_with('}') && Json::accept(first);
}

}  // namespace

Strings result_files(const std::string& folder) {
  Strings files;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("results") && name.ends_with(".jsonl")) files.push_back(entry.path());
  }
  std::ranges::sort(files, natural_less);
  return files;
}

void for_each_report(const std::string& path, const std::function<void(const Json&)>& use) {
  if (std::filesystem::is_directory(path)) {
    const Strings files = result_files(path);
    if (files.empty())
      throw InputError("{} is not a sweep's folder: it has no results.jsonl", path);
    for (const auto& file : files) read_lines(file, true, use);
  } else if (has_one_report_a_line(path)) {
    read_lines(path, false, use);
  } else {
    use(checked_report(parse_json(read_text(path), path), path));
  }
}

Json read_one_report(const std::string& path) {
  Json only;
  for_each_report(path, [&](const Json& report) {
    if (!only.is_null())
      throw InputError("{} holds several reports. Save one line of it to a file", path);
    only = report;
  });
  if (only.is_null()) throw InputError("{} holds no report", path);
  return only;
}

}  // namespace shardiff
