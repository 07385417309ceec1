// The reports of sweep, diff, replay and doctor.
#include <fmt/format.h>

#include "shardiff/report/describe.hpp"
#include "shardiff/report/document.hpp"

namespace shardiff {
namespace {

std::string pairs_text(const Json& object) {
  Strings pairs;
  for (const auto& [key, value] : object.items())
    pairs.push_back(key == "case" ? plain_text(value)
                                  : fmt::format("{}={}", key, plain_text(value)));
  return joined(pairs, " ");
}

}  // namespace

void describe_sweep(const Json& report, Document& document) {
  document.title = report.value("problem", "sweep");
  Strings totals;
  Table by_axis{"", {"axis", "value"}};
  for (const auto& [verdict, count] : report.at("counts").items()) {
    totals.push_back(fmt::format("{} {}", plain_text(count), verdict));
    by_axis.header.push_back(verdict);
  }
  document.summary =
      fmt::format("{}: {}.", counted(report.at("cases"), "case"), joined(totals, ", "));
  const bool all_listed = report.at("listed").size() == report.at("cases");
  for (const auto& row : report.at("by_axis")) {
    if (all_listed && row.at("axis") == "case") continue;
    Strings& cells =
        by_axis.rows.emplace_back(Strings{row.at("axis"), plain_text(row.at("value"))});
    for (const auto& verdict : report.at("counts").items())
      cells.push_back(plain_text(row.at("counts").value(verdict.key(), Json(0))));
  }
  Table cases{all_listed ? "" : "First cases that fail or did not run",
              {"case", "verdict", "cause", "tolerance fails"}};
  for (const auto& entry : report.at("listed")) {
    cases.rows.push_back({pairs_text(entry.at("point")), entry.at("verdict"), entry.at("cause"),
                          entry.at("tolerance")});
  }
  document.tables = {by_axis, cases};
}

void describe_diff(const Json& report, Document& document) {
  const Strings sources = strings_of(report.at("sources"));
  document.title = "diff  " + listed(sources, 6);
  document.summary =
      fmt::format("Of {} in common, {} changed bits and {} changed verdict.",
                  counted(report.at("compared"), "case"), plain_text(report.at("bits_changed")),
                  plain_text(report.at("verdicts_changed")));
  Table changes{"", {"case", "first tensor to part", "agree", "verdicts"}};
  for (const auto& change : report.at("changes")) {
    Strings groups;
    for (const auto& group : change.at("groups"))
      groups.push_back(joined(strings_of(group), " = "));
    if (changes.rows.size() < 12)
      changes.rows.push_back({change.at("case"), listed(strings_of(change.at("tensors")), 1),
                              joined(groups, " | "),
                              joined(strings_of(change.at("verdicts")), ", ")});
  }
  Table environments{"", {"setting"}};
  environments.header.insert(environments.header.end(), sources.begin(), sources.end());
  for (const auto& [key, values] : report.at("environments").items()) {
    Strings& row = environments.rows.emplace_back(Strings{key});
    for (const auto& value : values) row.push_back(value.is_null() ? "-" : plain_text(value));
  }
  document.tables = {changes, environments};
  for (const auto& group : report.at("agree")) {
    if (group.size() > 1) document.statements.push_back({"Agree", joined(strings_of(group), ", ")});
  }
  for (const auto& source : strings_of(report.at("outliers"))) {
    document.statements.push_back(
        {"Suspect", source + " disagrees with machines that have the same device, libraries and "
                             "settings. Test its hardware."});
  }
}

void describe_replay(const Json& report, Document& document) {
  document.title = "replay  " + problem_title(report);
  document.summary = document.verdict == "same" ? "Every result has the same bits as in the report."
                                                : "Some results do not have the report's bits.";
  if (document.verdict == "incomplete")
    document.summary = "No bits changed, but some results could not be replayed.";
  Table results{"", {"result", "unsharded", "sharded"}};
  for (const auto& result : report.at("replayed"))
    results.rows.push_back({result.at("name"), result.at("unsharded"), result.at("sharded")});
  Table environments{"", {"setting", "report", "now"}};
  for (const auto& [key, values] : report.at("environments").items())
    environments.rows.push_back({key, plain_text(values.at(0)), plain_text(values.at(1))});
  document.tables = {results, environments};
  if (report.at("verdicts").at(0) != report.at("verdicts").at(1))
    document.statements.push_back(
        {"Verdict", joined(strings_of(report.at("verdicts")), " became ")});
}

void describe_doctor(const Json& report, Document& document) {
  document.summary = document.verdict == "ok"
                         ? "Everything that was found computes correctly."
                         : "Something that was found does not compute correctly.";
  Table checks{"", {"part", "status", "detail"}};
  for (const auto& check : report.at("checks"))
    checks.rows.push_back({check.at("name"), check.at("status"), check.at("detail")});
  Table capabilities{"cuBLASLt capabilities", {"dtype", "algorithm"}, {}, true};
  const Json by_dtype = report.value("capabilities", Json::object());
  for (const auto& [dtype, lines] : by_dtype.items()) {
    for (const auto& line : strings_of(lines)) capabilities.rows.push_back({dtype, line});
  }
  document.tables = {checks, capabilities};
}

}  // namespace shardiff
