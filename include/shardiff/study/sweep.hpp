#pragma once

#include <map>
#include <string>

#include "shardiff/config/plan.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {

// Counts verdicts by axis as reports pass by, in memory that does not grow with their number.
class SweepSummary {
 public:
  void add(const Json& report);
  [[nodiscard]] Json report() const;

 private:
  using VerdictCounts = std::map<std::string, Index>;
  struct Axis {
    std::string key;
    std::vector<std::pair<Json, VerdictCounts>> values;
    bool too_many = false;
  };
  void count_on_axes(const Json& point, const std::string& verdict);

  Index cases_ = 0;
  int status_ = 0;  // of the worst case
  VerdictCounts counts_;
  std::vector<Axis> axes_;
  std::map<std::pair<std::string, std::string>, Json> grids_;  // for each pair of short axes
  Json listed_ = Json::array();
  Json troubled_ = Json::array();
  Json environment_ = Json::object();
};

// The report of one case of a plan. A case that cannot run gets a report that says why.
[[nodiscard]] Json run_planned_case(const Plan& plan, Index number,
                                    const Json& overrides = Json::object());

// Refuses a plan with values that no case could take.
void validate_plan(const Plan& plan);

// Cases whose number leaves `index` when divided by `count`.
struct SweepPart {
  Index index = 0;
  Index count = 1;
};

// Runs the part's cases that the folder lacks, and returns the summary of the whole folder.
// With devices, a process on each takes a share of them.
[[nodiscard]] Json sweep(const Plan& plan, const std::string& folder, SweepPart part,
                         const std::vector<Index>& devices);

}  // namespace shardiff
