#include "shardiff/study/compare.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "shardiff/ops/registry.hpp"
#include "shardiff/report/findings.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/study/given_files.hpp"
#include "shardiff/study/source_files.hpp"

namespace shardiff {
namespace {

// Files with DTensors say themselves how they make up the whole, so they become one.
std::vector<SavedModel> read_side(const Strings& paths) {
  require_ranks_within_limit(std::ssize(paths));
  std::vector<SavedModel> read;
  bool has_dtensors = false;
  for (const auto& path : paths) {
    if (paths.size() > 1 && is_checkpoint(path))
      throw InputError("{} is a whole checkpoint, so it cannot be one of several ranks", path);
    read.push_back(read_saved_model(path));
    has_dtensors = has_dtensors ||
                   (!is_checkpoint(path) && !read.back().parts[""].checkpoint.file.parts.empty());
  }
  if (!has_dtensors) return read;
  std::vector<TensorFile> ranks;
  Strings names;
  for (std::size_t i = 0; i < read.size(); ++i) {
    ranks.push_back(std::move(read[i].parts[""].checkpoint.file));
    names.push_back(std::filesystem::path(paths[i]).filename());
  }
  return {{{{"", {.checkpoint = join_ranks(std::move(ranks), names), .files = names}}}}};
}

// Training state is full of objects with no tensor, such as samplers, and each would get a note.
void add_warnings(const SavedModel& model, Report& report) {
  add_notes(report, model.notes);
  for (const auto& entry : model.parts) {
    if (!entry.second.is_state) add_notes(report, entry.second.checkpoint.file.warnings);
  }
}

}  // namespace

Report compare_report(const Strings& files, const Json& config) {
  const CompareOptions options{judge_settings(parse_case(config)),
                               config.value("only", Strings{}),
                               layouts_from(config),
                               config.value("bitwise", false),
                               config.value("equal-nan", false),
                               assignments(config, "name"),
                               config.value("exclude", Strings{}),
                               reads_main_part_only(config)};
  const SavedModel expected = read_side({files.front()}).front();
  const std::vector<SavedModel> actual = read_side({files.begin() + 1, files.end()});
  const Comparison comparison = compare_models(expected, actual, options);
  Report report = new_report("compare", config, {});
  report.problem =
      fmt::format("compare  {}{}", counted(std::ssize(comparison.tensors), "tensor"),
                  files.size() > 2 ? "  " + counted(std::ssize(files) - 1, "rank") : "");
  add_comparison(report, comparison);
  add_warnings(expected, report);
  for (const auto& each : actual) add_warnings(each, report);
  return report;
}

}  // namespace shardiff
