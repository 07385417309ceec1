// The reports of algos.
#include <fmt/format.h>

#include <algorithm>

#include "shardiff/report/describe.hpp"
#include "shardiff/report/document.hpp"
#include "shardiff/report/outcome.hpp"

namespace shardiff {
namespace {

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
    if (lists(group, gemm.at("chosen"))) {
      marks.emplace_back("default");
      chosen = group;
    }
    if (lists(group, gemm.at("heuristic"))) marks.emplace_back("heuristic");
    if (group.at("narrow_partials") == true) marks.emplace_back("16-bit partials");
    if (group.contains("schedule"))
      marks.push_back("simulated by " + plain_text(group.at("schedule")));
    all.rows.push_back({name, plain_text(group.at("hash")).substr(0, 8),
                        short_number(group.at("rms_sigmas"), 2), short_number(group.at("best_us")),
                        listed(strings_of(group.at("algorithms")), 1), joined(marks, ", ")});
    if (!group.at("problems").empty() && document.statements.size() < 4) {
      document.statements.push_back(
          {"Wrong", fmt::format("{}, {}: {}.", name, listed(strings_of(group.at("algorithms")), 1),
                                joined(strings_of(group.at("problems")), "; "))});
    }
  }
  summary.rows.push_back(
      {name, gemm_shape(gemm), std::to_string(count), std::to_string(gemm.at("classes").size()),
       chosen.is_null() ? "-" : short_number(chosen.at("rms_sigmas"), 2),
       chosen.is_null() ? "-" : short_number(chosen.at("best_us")), gemm.at("chosen")});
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

}  // namespace shardiff
