#include "shardiff/study/compare.hpp"

#include <fmt/format.h>

#include <filesystem>

#include "shardiff/ops/registry.hpp"
#include "shardiff/report/findings.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/study/given_files.hpp"

namespace shardiff {

Report compare_report(const Strings& files, const Json& config) {
  if (std::filesystem::is_directory(files.front()))
    throw InputError(
        "{} is a folder, and compare takes files. For captures use shardiff check, and for sweeps "
        "shardiff diff",
        files.front());
  const CompareOptions options{judge_settings(parse_case(config)), config.value("only", Strings{}),
                               layouts_from(config), config.value("bitwise", false),
                               config.value("equal-nan", false)};
  Strings warnings;
  auto actual = read_all(files, warnings, options.only);
  const TensorFile expected = std::move(actual.front());
  actual.erase(actual.begin());
  const Comparison comparison = compare_files(expected, actual, options);
  Report report = new_report("compare", config, {});
  report.problem = fmt::format("compare  {}{}", counted(std::ssize(comparison.tensors), "tensor"),
                               actual.size() > 1 ? "  " + counted(std::ssize(actual), "rank") : "");
  add_comparison(report, comparison);
  add_notes(report, warnings);
  return report;
}

}  // namespace shardiff
