#include "shardiff/study/summary.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "shardiff/report/outcome.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kMostValues = 24;
constexpr std::size_t kMostListed = 24;

// From best to worst.
const Strings& sweep_verdicts() {
  static const Strings order{"unsupported",    "identical", "rounding", "inconclusive",
                             "precision-loss", "overflow",  "defect",   "error"};
  return order;
}

bool is_worse(const std::string& a, const std::string& b) {
  return b.empty() ||
         std::ranges::find(sweep_verdicts(), a) > std::ranges::find(sweep_verdicts(), b);
}

Json counts_json(const std::map<std::string, Index>& counts) {
  Json json = Json::object();
  for (const auto& verdict : sweep_verdicts()) {
    if (counts.contains(verdict)) json[verdict] = counts.at(verdict);
  }
  return json;
}

Json case_entry(const Json& report) {
  const Json causes = report.value("causes", Json::array());
  const Json trials = report.value("trials", Json::object());
  std::string tolerance = any_tensor_fails_tolerance(report) ? "yes" : "no";
  if (!trials.empty())
    tolerance = fmt::format("{} of {} seeds", plain_text(trials.at("failed")),
                            plain_text(trials.at("count")));
  return {{"point", report.value("point", Json{{"case", report.value("problem", "")}})},
          {"verdict", report.at("verdict")},
          {"cause", causes.empty() || report.at("verdict") == "inconclusive"
                        ? report.value("message", "-")
                        : plain_text(causes[0].at("name"))},
          {"tolerance", report.contains("message") ? "-" : tolerance}};
}

}  // namespace

void SweepSummary::count_on_axes(const Json& point, const std::string& verdict) {
  std::vector<std::pair<std::string, std::string>> places;
  for (const auto& [key, value] : point.items()) {
    auto axis = std::ranges::find(axes_, key, &Axis::key);
    if (axis == axes_.end()) axis = axes_.insert(axis, Axis{key, {}});
    if (axis->too_many) continue;
    auto entry = std::ranges::find(axis->values, value, &std::pair<Json, VerdictCounts>::first);
    if (entry == axis->values.end()) entry = axis->values.emplace(entry, value, VerdictCounts{});
    ++entry->second[verdict];
    axis->too_many = axis->values.size() > kMostValues;
    for (const auto& [earlier_key, earlier_value] : places) {
      Json& cell = grids_[{earlier_key, key}][earlier_value][plain_text(value)];
      if (is_worse(verdict, cell.is_null() ? "" : plain_text(cell))) cell = verdict;
    }
    places.emplace_back(key, plain_text(value));
  }
}

void SweepSummary::add(const Json& report) {
  const std::string verdict = report.at("verdict");
  const int status = exit_status(report);
  status_ = worse_status(status_, status);
  ++cases_;
  ++counts_[verdict];
  count_on_axes(report.value("point", Json::object()), verdict);
  if (listed_.size() < kMostListed) listed_.push_back(case_entry(report));
  if ((status != 0 || verdict == "unsupported") && troubled_.size() < kMostListed / 3)
    troubled_.push_back(case_entry(report));
  if (environment_.size() <= 1) environment_ = report.value("environment", Json::object());
}

Json SweepSummary::report() const {
  Json report = new_report("sweep", Json::object(), {});
  report["environment"].update(environment_);
  const Json counts = counts_json(counts_);
  report.update(
      {{"problem",
        fmt::format("sweep  {}{}", environment_.value("backend", ""),
                    environment_.value("backend", "").starts_with("sim:") ? " (simulated)" : "")},
       {"verdict", counts.empty() ? "identical" : std::prev(counts.end()).key()},
       {"status", counts.size() == 1 && counts.contains("unsupported") ? 3 : status_},
       {"cases", cases_},
       {"counts", counts},
       {"by_axis", Json::array()},
       {"listed", std::cmp_less_equal(cases_, kMostListed) ? listed_ : troubled_}});
  std::vector<const Axis*> short_axes;
  for (const auto& axis : axes_) {
    if (!axis.too_many) short_axes.push_back(&axis);
    if (axis.too_many)
      report["by_axis"].push_back({{"axis", axis.key}, {"value", "(all)"}, {"counts", counts}});
    for (std::size_t i = 0; !axis.too_many && i < axis.values.size(); ++i) {
      report["by_axis"].push_back({{"axis", axis.key},
                                   {"value", axis.values[i].first},
                                   {"counts", counts_json(axis.values[i].second)}});
    }
  }
  if (short_axes.size() >= 2 && grids_.contains({short_axes[0]->key, short_axes[1]->key})) {
    Strings columns;
    for (const auto& [value, verdicts] : short_axes[1]->values)
      columns.push_back(plain_text(value));
    report["grid"] = {{"row_axis", short_axes[0]->key},
                      {"column_axis", short_axes[1]->key},
                      {"columns", columns},
                      {"cells", grids_.at({short_axes[0]->key, short_axes[1]->key})}};
  }
  return report;
}

}  // namespace shardiff
