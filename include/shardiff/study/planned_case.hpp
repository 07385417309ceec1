#pragma once

#include "shardiff/config/case.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/study/plan.hpp"

namespace shardiff {

// The report of one case of a plan. A case that cannot run gets a report that says why.
[[nodiscard]] Report run_planned_case(const Plan& plan, Index number,
                                      const Json& overrides = Json::object());

// All of a small plan's cases, or a spread of a large one's. Refuses values that no case could
// take.
[[nodiscard]] std::vector<Case> sampled_cases(const Plan& plan);

}  // namespace shardiff
