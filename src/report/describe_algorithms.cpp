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

std::string gemm_label(const Json& gemm) {
  return fmt::format("{}, {}", plain_text(gemm.at("pass")), plain_text(gemm.at("side")));
}

// An algorithm that is wrong or that fails.
struct Misbehaviour {
  Statement statement;
  bool by_default;
};

// Those of the defaults first.
std::vector<Misbehaviour> misbehaviours_in(const Json& report) {
  std::vector<Misbehaviour> found;
  for (const auto& gemm : report.at("gemms")) {
    const auto add = [&](const char* label, const std::string& who, const std::string& what,
                         bool by_default) {
      found.push_back(
          {{label, fmt::format("{} ({}), {}: {}.", gemm_label(gemm), gemm_shape(gemm), who, what)},
           by_default});
    };
    for (const auto& failure : gemm.value("failed", Json::array())) {
      const Json& algorithm = failure.at("algorithm");
      add("Fails", algorithm.is_null() ? "the search" : plain_text(algorithm), failure.at("reason"),
          algorithm.is_null() || algorithm == gemm.at("chosen"));
    }
    for (const auto& group : gemm.at("classes")) {
      if (group.at("problems").empty()) continue;
      add("Wrong", listed(strings_of(group.at("algorithms")), 1),
          joined(strings_of(group.at("problems")), "; "), lists(group, gemm.at("chosen")));
    }
  }
  std::ranges::stable_partition(found, &Misbehaviour::by_default);
  return found;
}

void add_misbehaviours(const Json& report, Document& document) {
  constexpr std::size_t kShown = 4;
  const auto found = misbehaviours_in(report);
  if (found.empty()) return;
  document.summary = found.front().by_default
                         ? "A GEMM is wrong, or fails, as it runs by default."
                         : "Some algorithms are wrong, or fail. None of them runs by default.";
  for (std::size_t i = 0; i < std::min(found.size(), kShown); ++i)
    document.statements.push_back(found[i].statement);
  if (found.size() > kShown) {
    document.statements.push_back(
        {document.statements.back().label,
         fmt::format("The JSON report has {} more.", found.size() - kShown)});
  }
}

// Which passes differ, and why.
std::string bits_summary(const Json& answers) {
  Strings reasons;
  Strings same;
  Strings other_class;
  for (const auto& answer : answers) {
    const std::string pass = answer.at("pass");
    if (answer.at("split_sum") == true) {
      reasons.push_back(fmt::format("in {}, where the ranks split the sum", pass));
    } else {
      (answer.at("same_class") == true ? same : other_class).push_back(pass);
    }
  }
  if (!other_class.empty()) {
    reasons.insert(reasons.begin(),
                   fmt::format("in {}, where the shard's GEMM adds in another order",
                               joined(other_class, " and ")));
  }
  if (reasons.empty()) return "The full and shard shapes give the same bits.";
  return fmt::format(
      "The bits differ {}.{}", joined(reasons, ", and "),
      same.empty() ? "" : fmt::format(" They are the same in {}.", joined(same, " and ")));
}

std::string changes_summary(const Json& report) {
  if (report.at("verdict") == "inconclusive")
    return "No GEMM has the same shape in both logs, so nothing was compared.";
  const Json& changed = report.at("changed");
  const Index problems = std::ranges::count_if(
      changed, [](const Json& change) { return change.value("what", "") == "problem"; });
  const std::string algorithms = fmt::format("{} in both logs changed algorithm.",
                                             counted(std::ssize(changed) - problems, "GEMM"));
  return problems == 0 ? algorithms
                       : fmt::format("{} changed a type or a setting, and {}",
                                     counted(problems, "GEMM"), algorithms);
}

void add_classes(const Json& gemm, Table& summary, Table& all) {
  const std::string name = gemm_label(gemm);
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
  }
  summary.rows.push_back(
      {name, gemm_shape(gemm), std::to_string(count), std::to_string(gemm.at("classes").size()),
       chosen.is_null() ? "-" : short_number(chosen.at("rms_sigmas"), 2),
       chosen.is_null() ? "-" : short_number(chosen.at("best_us")), gemm.at("chosen")});
}

}  // namespace

void describe_algorithms(const Json& report, Document& document) {
  document.title = problem_title(report);
  document.summary = bits_summary(report.at("answers"));
  add_misbehaviours(report, document);
  Table summary{"", {"GEMM", "m x n x k", "algorithms", "classes", "sigmas", "best us", "default"}};
  Table all{
      "Classes", {"GEMM", "class", "sigmas", "best us", "fastest algorithm", "marks"}, {}, true};
  Strings cut_off;
  for (const auto& gemm : report.at("gemms")) {
    add_classes(gemm, summary, all);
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
        {"Cut off", fmt::format("{}. --budget and --exhaustive go further.", listed(cut_off, 3))});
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
  if (report.contains("changed")) document.summary = changes_summary(report);
  document.tables = {changed, gemms};
}

}  // namespace shardiff
