// The reports of sweep, diff, replay and doctor.
#include <fmt/format.h>

#include "describe.hpp"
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

void describe(const Report& report, const SweepBody& body, Document& document) {
  document.title = report.problem;
  Strings totals;
  Table by_axis{"", {"axis", "value"}};
  for (const auto& [verdict, count] : body.counts) {
    totals.push_back(fmt::format("{} {}", count, verdict));
    by_axis.header.push_back(verdict);
  }
  document.summary = fmt::format("{}: {}.", counted(body.cases, "case"), joined(totals, ", "));
  if (body.cases == 0) document.summary = "No case has run yet.";
  const bool all_listed = std::ssize(body.listed) == body.cases;
  for (const auto& row : body.by_axis) {
    if (all_listed && row.axis == "case") continue;
    Strings& cells = by_axis.rows.emplace_back(Strings{row.axis, plain_text(row.value)});
    for (const auto& [verdict, count] : body.counts)
      cells.push_back(std::to_string(value_in(row.counts, verdict).value_or(0)));
  }
  Table cases{all_listed ? "" : "First cases that fail or did not run",
              {"case", "verdict", "cause", "tolerance fails"}};
  for (const auto& entry : body.listed) {
    cases.rows.push_back(
        {pairs_text(entry.point), word_for(entry.verdict), entry.cause, entry.tolerance});
  }
  document.tables = {by_axis, cases};
}

void describe(const Report& /*report*/, const DiffBody& body, Document& document) {
  const Strings& sources = body.sources;
  document.title = "diff  " + listed(sources, 6);
  document.summary =
      fmt::format("Of {} in common, {} changed bits and {} changed verdict.",
                  counted(body.compared, "case"), body.bits_changed, body.verdicts_changed);
  Table changes{"", {"case", "first tensor that differs", "agree", "verdicts"}};
  for (const auto& change : body.changes) {
    Strings groups;
    for (const auto& group : change.groups) groups.push_back(joined(group, " = "));
    if (changes.rows.size() < 12)
      changes.rows.push_back({change.name, listed(change.tensors, 1), joined(groups, " | "),
                              joined(change.verdicts, ", ")});
  }
  Table environments{"", {"setting"}};
  environments.header.insert(environments.header.end(), sources.begin(), sources.end());
  for (const auto& [key, values] : body.environments) {
    Strings& row = environments.rows.emplace_back(Strings{key});
    for (const auto& value : values) row.push_back(value.value_or("-"));
  }
  document.tables = {changes, environments};
  for (const auto& group : body.agree) {
    if (group.size() > 1) document.statements.push_back({"Agree", joined(group, ", ")});
  }
  for (const auto& source : body.outliers) {
    document.statements.push_back(
        {"Suspect", source + " disagrees with machines that have the same device, libraries and "
                             "settings. Test its hardware."});
  }
}

void describe(const Report& report, const ReplayBody& body, Document& document) {
  document.title = "replay  " + problem_title(report);
  document.summary = report.verdict == Outcome::same
                         ? "Every result has the same bits as in the report."
                         : "Some results do not have the report's bits.";
  if (report.verdict == Outcome::incomplete)
    document.summary = "No bits changed, but some results could not be replayed.";
  Table results{"", {"result", "unsharded", "sharded"}};
  for (const auto& result : body.replayed)
    results.rows.push_back({result.name, result.unsharded, result.sharded});
  Table environments{"", {"setting", "report", "now"}};
  for (const auto& [key, values] : body.environments)
    environments.rows.push_back({key, values.at(0).value_or("-"), values.at(1).value_or("-")});
  document.tables = {results, environments};
  if (const auto [before, now] = body.verdicts; before != now)
    document.statements.push_back({"Verdict", word_for(before) + " became " + word_for(now)});
}

void describe(const Report& report, const DoctorBody& body, Document& document) {
  document.summary = report.verdict == Outcome::ok
                         ? "Everything that was found computes correctly."
                         : "Something that was found does not compute correctly.";
  Table checks{"", {"part", "status", "detail"}};
  for (const auto& check : body.checks)
    checks.rows.push_back({check.name, check.status, check.detail});
  Table capabilities{"cuBLASLt capabilities", {"dtype", "algorithm"}, {}, true};

  for (const auto& [dtype, lines] : body.capabilities) {
    for (const auto& line : lines) capabilities.rows.push_back({dtype, line});
  }
  document.tables = {checks, capabilities};
}

}  // namespace shardiff
