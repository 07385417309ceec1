// The report on two captured training steps.
#include <fmt/ranges.h>

#include <algorithm>

#include "describe.hpp"
#include "shardiff/report/outcome.hpp"

namespace shardiff {
namespace {

std::string fault_text(const FaultPlace& fault) {
  Strings ranks;
  for (const Index rank : fault.ranks) ranks.push_back(std::to_string(rank));
  Strings parts{fault.tensor,
                ranks.empty() ? "" : (ranks.size() > 1 ? "ranks " : "rank ") + listed(ranks, 6),
                fault.rows, fault.columns};
  std::erase(parts, "");
  std::string text = fmt::format(
      "{}, {}: {}.", fault.module,
      fault.pass == "start" ? "at the start" : fmt::format("{}, step {}", fault.pass, fault.step),
      joined(parts, ", "));
  if (fault.difference && !fault.factor)
    text += fmt::format(" Off by {}.", relative_size(*fault.difference));
  return fault.observation.empty() ? text : text + ' ' + fault.observation;
}

std::string step_summary(const Report& report, const StepEntry& step) {
  if (report.verdict == Outcome::identical)
    return "Every end result has the same bits on both sides.";
  if (report.verdict == Outcome::rounding) {
    return step.twins ? "The two runs compute the same function, and differ only by rounding."
                      : "The two runs agree as far as rounding lets them be compared.";
  }
  const bool ends_differ =
      std::ranges::count(step.results, Verdict::defect, &EndResult::verdict) > 0;
  return report.verdict == Outcome::defect && ends_differ
             ? "The two runs compute different functions."
             : "";
}

}  // namespace

void describe_step(const Report& report, const StepEntry& step, Document& document) {
  if (const std::string summary = step_summary(report, step); !summary.empty())
    document.summary = summary;
  if (step.fault) document.statements.push_back({"First", fault_text(*step.fault)});
  Table results{
      "End results", {"name", "kind", "step", "differs by", "limit", "verdict"}, {}, true};
  for (const auto& result : step.results) {
    // Equal first values are the rule, and would double the table.
    if (result.verdict == Verdict::identical &&
        (result.kind == "parameter" || result.kind == "buffer"))
      continue;
    results.rows.push_back({result.name, result.kind, std::to_string(result.step),
                            short_number(result.difference, 2), short_number(result.limit, 2),
                            word_for(result.verdict)});
  }
  document.tables.insert(document.tables.begin(), std::move(results));
}

}  // namespace shardiff
