#pragma once

#include "shardiff/diff/gap.hpp"
#include "shardiff/judge/judgement.hpp"

namespace shardiff {

// The gap between the two sides, measured as suggest_tolerance() needs it.
[[nodiscard]] Gap rounding_gap(const Tensor& unsharded, const Tensor& sharded);

// A tolerance that rounding will not break on other inputs of the same kind.
// `one_factor` is for results that are all off by one shared factor, not scattered.
// Nothing if it would catch only gross errors.
[[nodiscard]] std::optional<Suggestion> suggest_tolerance(const TensorJudgement& tensor,
                                                          const Gap& gap, bool one_factor);

}  // namespace shardiff
