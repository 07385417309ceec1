#include "shardiff/study/compare.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "shardiff/ops/registry.hpp"
#include "shardiff/report/findings.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/study/given_files.hpp"

namespace shardiff {
namespace {

// Files with DTensors say themselves how they make up the whole, so they become one.
std::vector<Checkpoint> read_side(const Strings& paths) {
  require_ranks_within_limit(std::ssize(paths));
  std::vector<Checkpoint> read;
  for (const auto& path : paths) {
    if (paths.size() > 1 && is_checkpoint(path))
      throw InputError("{} is a whole checkpoint, so it cannot be one of several ranks", path);
    read.push_back(read_checkpoint(path));
  }
  if (std::ranges::all_of(read, [](const Checkpoint& each) { return each.file.parts.empty(); }))
    return read;
  std::vector<TensorFile> ranks;
  Strings names;
  for (std::size_t i = 0; i < read.size(); ++i) {
    ranks.push_back(std::move(read[i].file));
    names.push_back(std::filesystem::path(paths[i]).filename());
  }
  return {join_ranks(std::move(ranks), names)};
}

}  // namespace

Report compare_report(const Strings& files, const Json& config) {
  const CompareOptions options{judge_settings(parse_case(config)),
                               config.value("only", Strings{}),
                               layouts_from(config),
                               config.value("bitwise", false),
                               config.value("equal-nan", false),
                               assignments(config, "name")};
  const Checkpoint expected = read_side({files.front()}).front();
  const std::vector<Checkpoint> actual = read_side({files.begin() + 1, files.end()});
  const Comparison comparison = compare_files(expected, actual, options);
  Report report = new_report("compare", config, {});
  report.problem =
      fmt::format("compare  {}{}", counted(std::ssize(comparison.tensors), "tensor"),
                  files.size() > 2 ? "  " + counted(std::ssize(files) - 1, "rank") : "");
  ComparedBody& body = add_comparison(report, comparison);
  body.expected_format = expected.format;
  body.actual_format = actual.front().format;
  add_notes(report, expected.file.warnings);
  for (const auto& each : actual) add_notes(report, each.file.warnings);
  return report;
}

}  // namespace shardiff
