#pragma once

#include "shardiff/trace/step_judgement.hpp"

// Twins show that two sources agree. These hold the kernels that really ran to their sources.
namespace shardiff {

// forms.cpp. The first kernel on either side that does not compute its wide form.
[[nodiscard]] std::optional<gap::OffForm> first_off_form(
    const std::array<const StepGraph*, 2>& sides);
// Adds how finely each was tested, or else a gap. Returns a fault that the other side proves.
[[nodiscard]] std::optional<StepFault> judge_forms(const std::array<const StepGraph*, 2>& sides,
                                                   StepJudgement& judgement);

// plain_run.cpp
[[nodiscard]] bool has_compiled_code(const StepGraph& graph);
// Adds how finely compiled code was tested, or a gap if it had to be and was not.
[[nodiscard]] std::optional<StepFault> judge_plain_run(const StepGraph& graph, std::size_t side,
                                                       bool is_required, StepJudgement& judgement);

}  // namespace shardiff
