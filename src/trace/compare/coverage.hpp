#pragma once

#include "../align/parameters.hpp"
#include "../align/rows.hpp"

// What two captured steps show and what they lack, whatever the verdict.
namespace shardiff {

void add_unpaired(const Starts& starts, StepJudgement& judgement);
void add_zero_starts(const Starts& starts, StepJudgement& judgement);
void add_unread(const Matcher& matcher, StepJudgement& judgement);
void add_outside(const Matcher& matcher, StepJudgement& judgement);
// Lost twins and near-ties.
void add_events(const Matcher& matcher, StepJudgement& judgement);
[[nodiscard]] Compared module_coverage(const Matcher& matcher,
                                       const std::function<bool(const std::string&)>& is_wanted);

}  // namespace shardiff
