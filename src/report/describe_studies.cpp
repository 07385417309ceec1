// The reports of algos, sweep, diff, replay and doctor.
#include <fmt/format.h>

#include <algorithm>

#include "shardiff/report/document.hpp"

namespace shardiff {
namespace {

std::string gemm_shape(const Json& gemm) {
  return joined(strings_of({gemm.at("m"), gemm.at("n"), gemm.at("k")}), " x ");
}

bool lists(const Json& group, const Json& name) {
  return std::ranges::count(group.at("algorithms"), name) > 0;
}

void add_classes(const Json& gemm, Table& summary, Table& all, Document& document) {
  const std::string name =
      fmt::format("{}, {}", plain_text(gemm.at("pass")), plain_text(gemm.at("side")));
  std::size_t count = 0;
  Json chosen;
  for (const auto& group : gemm.at("classes")) {
    count += group.at("algorithms").size();
    Strings marks;
    if (lists(group, gemm.at("chosen"))) marks.emplace_back("default"), chosen = group;
    if (lists(group, gemm.at("heuristic"))) marks.emplace_back("heuristic");
    if (group.at("narrow_partials") == true) marks.emplace_back("16-bit partials");
    if (group.contains("schedule"))
      marks.push_back("simulated by " + plain_text(group["schedule"]));
    all.rows.push_back({name, plain_text(group.at("hash")).substr(0, 8),
                        short_number(group.at("rms_sigmas"), 2), short_number(group.at("best_us")),
                        listed(strings_of(group["algorithms"]), 1), joined(marks, ", ")});
    if (!group.at("problems").empty() && document.statements.size() < 4) {
      document.statements.push_back(
          {"Wrong", fmt::format("{}, {}: {}.", name, listed(strings_of(group["algorithms"]), 1),
                                joined(strings_of(group["problems"]), "; "))});
    }
  }
  summary.rows.push_back(
      {name, gemm_shape(gemm), std::to_string(count), std::to_string(gemm["classes"].size()),
       chosen.is_null() ? "-" : short_number(chosen.at("rms_sigmas"), 2),
       chosen.is_null() ? "-" : short_number(chosen.at("best_us")), gemm.at("chosen")});
}

std::string pairs_text(const Json& object) {
  Strings pairs;
  for (const auto& [key, value] : object.items())
    pairs.push_back(key == "case" ? plain_text(value)
                                  : fmt::format("{}={}", key, plain_text(value)));
  return joined(pairs, " ");
}

}  // namespace

void describe_algorithms(const Json& report, Document& document) {
  document.title = problem_title(report);
  document.summary = document.verdict == "identical"
                         ? "The full and shard shapes give the same bits."
                         : "The full and shard shapes do not give the same bits.";
  if (tone_of(document.verdict) == Tone::bad)
    document.summary = "At least one algorithm computes a wrong result.";
  Table summary{"", {"GEMM", "m x n x k", "algorithms", "classes", "sigmas", "best us", "default"}};
  Table all{
      "Classes", {"GEMM", "class", "sigmas", "best us", "fastest algorithm", "marks"}, {}, true};
  Strings cut_off;
  for (const auto& gemm : report.at("gemms")) {
    add_classes(gemm, summary, all, document);
    for (const auto& what : strings_of(gemm.at("cut_off"))) {
      if (std::ranges::count(cut_off, what) == 0) cut_off.push_back(what);
    }
  }
  // A screen has room for the forward pass's first classes, which include the default's.
  Table first{"", all.header};
  for (const auto& row : all.rows) {
    const auto shown = std::ranges::count(first.rows, row.front(),
                                          [](const Strings& other) { return other.front(); });
    if (row.front().starts_with("forward") && (shown < 3 || row.back().starts_with("default")))
      first.rows.push_back(row);
  }
  document.tables = {summary, first, all};
  for (const auto& answer : report.at("answers"))
    document.statements.push_back({answer.at("pass"), answer.at("text")});
  if (!cut_off.empty())
    document.statements.push_back(
        {"Cut off", fmt::format("{}. --exhaustive goes further.", listed(cut_off, 3))});
}

void describe_log(const Json& report, Document& document) {
  document.title = "cuBLASLt log  " + joined(strings_of(report.at("logs")), "  ");
  document.summary = "A log shows which algorithms ran, not whether their results were right.";
  Table gemms{
      "GEMMs", {"GEMM", "log", "calls", "algorithm", "schedule"}, {}, report.contains("changed")};
  for (const auto& gemm : report.at("gemms")) {
    gemms.rows.push_back({gemm.at("problem"), gemm.at("side"), plain_text(gemm.at("calls")),
                          gemm.at("chosen"), gemm.value("schedule", "-")});
  }
  Table changed{"", {"GEMM", "first log", "second log"}};
  for (const auto& change : report.value("changed", Json::array())) {
    changed.rows.push_back({change.at("problem"), joined(strings_of(change.at("first")), "; "),
                            joined(strings_of(change.at("second")), "; ")});
  }
  if (report.contains("changed"))
    document.summary = fmt::format("{} in both logs changed algorithm.",
                                   counted(std::ssize(changed.rows), "GEMM"));
  document.tables = {changed, gemms};
}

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
  const bool all_listed = report.at("listed").size() == report["cases"];
  for (const auto& row : report.at("by_axis")) {
    if (all_listed && row.at("axis") == "case") continue;
    Strings& cells =
        by_axis.rows.emplace_back(Strings{row.at("axis"), plain_text(row.at("value"))});
    for (const auto& verdict : report["counts"].items())
      cells.push_back(plain_text(row.at("counts").value(verdict.key(), Json(0))));
  }
  Table cases{all_listed ? "" : "First cases that fail or did not run",
              {"case", "verdict", "cause", "tolerance fails"}};
  for (const auto& entry : report["listed"]) {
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
  if (report.at("verdicts").at(0) != report["verdicts"].at(1))
    document.statements.push_back({"Verdict", joined(strings_of(report["verdicts"]), " became ")});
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
