#pragma once

#include "../align/parameters.hpp"
#include "end_results.hpp"
#include "status.hpp"

// What is compared besides gradients and updates, by the file that has it. `ends` are the gradients
// or the outputs of one step.
namespace shardiff {

// outputs.cpp. Adds a gap or a remark for those that cannot be compared.
[[nodiscard]] Ends compare_outputs(const MatchStatuses& statuses, Index step, bool has_trained,
                                   StepJudgement& judgement);
// loss_values.cpp: for a step whose gradients agree within `limit`.
[[nodiscard]] Ends compare_losses(const MatchStatuses& statuses, Index step, double limit);
// The factors that the ranks' gradients have as they enter the model. None if they have several.
[[nodiscard]] std::vector<double> loss_factors(const MatchStatuses& statuses, Index step);
// states.cpp: call after the step's updates.
[[nodiscard]] Ends compare_states(const MatchStatuses& statuses,
                                  const std::array<ShardIndex, 2>& pieces, const EndJudge& ends,
                                  Index step, const StepOptions& options, StepJudgement& judgement);

// obstacles.cpp: why starting values that differ prove no fault, such as that each side drew its
// own.
[[nodiscard]] std::optional<gap::Any> doubt_about_starts(const Matcher& matcher,
                                                         const Starts& starts);
// Under verify, only another number of ranks explains other data.
[[nodiscard]] bool must_have_same_data(const Matcher& matcher);
[[nodiscard]] bool has_unequal_replicas(const SharedParameter& parameter);
// Whether the wrong results are no further off than a lost twin or the step's conditioning may put
// them. A limit is an estimate, and a defect needs more than to miss one narrowly. `is_explained`
// is whether the difference has a cause or a pattern, which noise seldom leaves.
[[nodiscard]] std::optional<gap::Any> noise_doubt(const Matcher& matcher, const Ends& ends,
                                                  const StepFault& fault, bool is_explained);
// Once the runs have parted for no fault: all that would part them, which is not in `gaps` yet.
void add_obstacles(const Matcher& matcher, Index step, std::vector<gap::Any>& gaps);

// accuracy.cpp: twins that agree show the same function. This asks whether each side's real values
// follow them, and adds a remark for a loss of accuracy that correct code has too.
[[nodiscard]] std::optional<Culprit> find_inaccuracy(const MatchStatuses& statuses,
                                                     const Ends& ends,
                                                     std::vector<remark::Any>& remarks);

// Whether a loss scaler found an overflow in the gradients, and left the parameters as they were.
[[nodiscard]] bool was_skipped(const Matcher& matcher, const Ends& ends, Index step);

// clipped.cpp: whether the shadow run saw a clip, so that ShardSummary::clip has its factor.
[[nodiscard]] bool has_known_clip(const StepGraph& graph, Index step);
// Or, in one process, a gradient is the sum of its terms times a factor that is no loss scale and
// no mean over micro-batches. So a fused kernel shows too, and a capture without twins.
[[nodiscard]] bool was_clipped(const StepGraph& graph, Index step);

// Whether a single number that was computed after the backward pass is one of these. Clipping takes
// a factor on the gradients out again, but its norm still has it.
class ClipNumbers {
 public:
  ClipNumbers(const StepGraph& graph, Index step);
  [[nodiscard]] bool has_any(std::initializer_list<double> numbers, double limit) const;

 private:
  std::set<double> numbers_;
};

// layers.cpp: a layer's sigmas hold it to the formula that its class's name suggests. This takes
// out the faults of those that the graph shows to be right, and returns those with another formula.
Strings clear_right_layers(const Matcher& matcher, const Ends& ends, Judgement& layers);
// Where the runs part for a reason that proves no fault, operands that differ prove none either.
void clear_operand_faults(Judgement& layers);
// Nor does a partial sum, if the capture cannot show what the model's caller does with it.
void clear_partial_sums(const std::vector<gap::Any>& gaps, Judgement& layers);
// A loss scaler expects its gradients to overflow now and then.
void clear_overflows(Judgement& layers);
// The worst of those that are left, if there is one.
[[nodiscard]] std::optional<StepFault> fault_in_layers(const Judgement& layers);
[[nodiscard]] Place place_of_layer(const Judgement& layers, const std::string& layer);

// coverage.cpp: what the two sides show and what they lack, whatever the verdict.
void add_coverage(const Matcher& matcher, const Starts& starts, const StepOptions& options,
                  StepJudgement& judgement);

// rounding.cpp: for two runs whose twins agree, from their first step.
[[nodiscard]] RoundingAccount account_for_rounding(const MatchStatuses& statuses, const Ends& ends);

// depth.cpp: the difference through one step, at a bounded number of points. The tensor called
// `named` and its neighbours are among them.
[[nodiscard]] std::vector<DepthPoint> depth_profile(const MatchStatuses& statuses, Index step,
                                                    const std::string& named);

}  // namespace shardiff
