#pragma once

#include "../align/parameters.hpp"
#include "status.hpp"

// What is compared besides gradients and updates, by the file that has it. `ends` are the gradients
// or the outputs of one step.
namespace shardiff {

// outputs.cpp: the end results of a step in which no parameter has a gradient. Adds to `gaps` those
// with no counterpart.
[[nodiscard]] Ends compare_outputs(const MatchStatuses& statuses, Index step,
                                   std::vector<gap::Any>& gaps);

// accuracy.cpp: twins that agree show the same function. This asks whether each side's real values
// follow them, and adds a remark for a loss of accuracy that correct code has too.
[[nodiscard]] std::optional<Culprit> find_inaccuracy(const MatchStatuses& statuses,
                                                     const Ends& ends,
                                                     std::vector<remark::Any>& remarks);

// clipped.cpp: whether the shadow run saw a clip, so that ShardSummary::clip has its factor.
[[nodiscard]] bool has_known_clip(const StepGraph& graph, Index step);
// Or, in one process, a gradient is the sum of its terms times a factor that is no loss scale and
// no mean over micro-batches. So a fused kernel shows too, and a capture without twins.
[[nodiscard]] bool was_clipped(const StepGraph& graph, Index step);

// layers.cpp: a layer's sigmas hold it to the formula that its class's name suggests. This takes
// out the faults of those that the graph shows to be right, and returns those with another formula.
Strings clear_right_layers(const Matcher& matcher, const Ends& ends, Judgement& layers);
// Where the runs part for a reason that proves no fault, operands that differ prove none either.
void clear_operand_faults(Judgement& layers);
// The worst of those that are left, if there is one.
[[nodiscard]] std::optional<StepFault> fault_in_layers(const Judgement& layers);
[[nodiscard]] Place place_of_layer(const Judgement& layers, const std::string& layer);

// coverage.cpp: what the two sides show and what they lack, whatever the verdict.
void add_coverage(const Matcher& matcher, const Starts& starts, const StepOptions& options,
                  StepJudgement& judgement);
void add_zero_starts(const Starts& starts, StepJudgement& judgement);

// rounding.cpp: for two runs whose twins agree, from their first step.
[[nodiscard]] RoundingAccount account_for_rounding(const MatchStatuses& statuses, const Ends& ends);

// depth.cpp: the difference through one step, at a bounded number of points. The tensor called
// `named` and its neighbours are among them.
[[nodiscard]] std::vector<DepthPoint> depth_profile(const MatchStatuses& statuses, Index step,
                                                    const std::string& named);

}  // namespace shardiff
