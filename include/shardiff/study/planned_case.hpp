#pragma once

#include "shardiff/config/plan.hpp"

namespace shardiff {

// The report of one case of a plan. A case that cannot run gets a report that says why.
[[nodiscard]] Json run_planned_case(const Plan& plan, Index number,
                                    const Json& overrides = Json::object());

// Refuses a plan with values that no case could take.
void validate_plan(const Plan& plan);

}  // namespace shardiff
