#include "shardiff/study/summary.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "shardiff/report/outcome.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kMostValues = 24;
constexpr std::size_t kMostListed = 24;

Entries<Index> by_word(const std::map<Outcome, Index>& counts) {
  Entries<Index> entries;
  for (const auto& [verdict, count] : counts) entries.emplace_back(word_for(verdict), count);
  return entries;
}

ListedCase listed_case(const Report& report) {
  ListedCase entry{report.point.value_or(Json{{"case", report.problem}}), report.verdict, "-", "-"};
  if (const auto* not_run = report.as<NotRunBody>()) {
    entry.cause = not_run->message;
    return entry;
  }
  if (!report.causes.empty() && report.verdict != Outcome::inconclusive)
    entry.cause = report.causes.front().name;
  entry.tolerance = any_tensor_fails_tolerance(report) ? "yes" : "no";
  if (const auto* judged = report.as<JudgedBody>(); judged && judged->trials)
    entry.tolerance = fmt::format("{} of {} seeds", judged->trials->failed, judged->trials->count);
  return entry;
}

}  // namespace

void SweepSummary::count_on_axes(const Json& point, Outcome verdict) {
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
      Outcome& worst =
          entry_for(entry_for(grids_[{earlier_key, key}], earlier_value), plain_text(value));
      worst = std::max(worst, verdict);
    }
    places.emplace_back(key, plain_text(value));
  }
}

void SweepSummary::add(const Report& report) {
  const Outcome verdict = report.verdict;
  const int status = exit_status(report);
  status_ = worse_status(status_, status);
  ++cases_;
  ++counts_[verdict];
  count_on_axes(report.point.value_or(Json::object()), verdict);
  if (listed_.size() < kMostListed) listed_.push_back(listed_case(report));
  if ((status != 0 || verdict == Outcome::unsupported) && troubled_.size() < kMostListed / 3)
    troubled_.push_back(listed_case(report));
  if (environment_.size() <= 1) environment_ = report.environment;
}

Report SweepSummary::report() const {
  Report report = new_report("sweep", Json::object(), environment_);
  const std::string backend = value_in(environment_, "backend").value_or("");
  report.problem =
      fmt::format("sweep  {}{}", backend, backend.starts_with("sim:") ? " (simulated)" : "");
  report.verdict = counts_.empty() ? Outcome::listed : counts_.rbegin()->first;
  report.status = report.verdict == Outcome::unsupported ? 3 : status_;
  auto& body = report.body.emplace<SweepBody>();
  body = {.cases = cases_,
          .counts = by_word(counts_),
          .listed = std::cmp_less_equal(cases_, kMostListed) ? listed_ : troubled_};
  std::vector<const Axis*> short_axes;
  for (const auto& axis : axes_) {
    if (axis.too_many) {
      body.by_axis.push_back({axis.key, "(all)", body.counts});
      continue;
    }
    short_axes.push_back(&axis);
    for (const auto& [value, counts] : axis.values)
      body.by_axis.push_back({axis.key, value, by_word(counts)});
  }
  if (short_axes.size() >= 2 && grids_.contains({short_axes[0]->key, short_axes[1]->key})) {
    Strings columns;
    for (const auto& [value, verdicts] : short_axes[1]->values)
      columns.push_back(plain_text(value));
    body.grid = {short_axes[0]->key, short_axes[1]->key, columns,
                 grids_.at({short_axes[0]->key, short_axes[1]->key})};
  }
  return report;
}

}  // namespace shardiff
