#include "shardiff/report/reading.hpp"

#include <algorithm>
#include <filesystem>
#include <set>

#include "shardiff/io/text_file.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/report/json.hpp"

namespace shardiff {
namespace {

// Reads in one pass, so that pipes work. The first line shows whether each holds a report.
void read_reports(const std::string& path, bool from_sweep,
                  const std::function<void(const Report&)>& use) {
  bool one_a_line = from_sweep;
  std::string whole;
  Index number = 0;
  for_each_line(path, [&](std::string_view line) {
    if (++number == 1 && trimmed(line).ends_with('}') && Json::accept(line)) one_a_line = true;
    if (number == 1 && line.find('\0') != std::string_view::npos)
      throw InputError(
          "{} is not UTF-8 text, so it is no report. For tensor files, use shardiff compare", path);
    if (!one_a_line) return append_within_limit(whole, line, path);
    // A sweep that was killed may have left its last line unfinished.
    if (trimmed(line).empty() || (from_sweep && !line.ends_with('\n'))) return;
    const auto source = fmt::format("{}, line {},", path, number);
    use(report_from(parse_json(line, source), source));
  });
  if (!one_a_line) use(report_from(parse_json(whole, path), path));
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

void for_each_report(const std::string& path, const std::function<void(const Report&)>& use) {
  if (!std::filesystem::is_directory(path)) return read_reports(path, false, use);
  const Strings files = result_files(path);
  if (files.empty()) throw InputError("{} is not a sweep's folder: it has no results.jsonl", path);
  // A whole sweep and a part of it, run at the same time, both have that part's cases.
  std::set<Index> seen;
  for (const auto& file : files) {
    read_reports(file, true, [&](const Report& report) {
      if (!report.number || seen.insert(*report.number).second) use(report);
    });
  }
}

Report read_one_report(const std::string& path) {
  Report only;
  for_each_report(path, [&](const Report& report) {
    if (!only.command.empty())
      throw InputError("{} holds several reports. Save one line of it to a file", path);
    only = report;
  });
  if (only.command.empty()) throw InputError("{} holds no report", path);
  return only;
}

}  // namespace shardiff
