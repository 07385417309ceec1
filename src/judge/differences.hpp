#pragma once

#include "shardiff/diff/gap.hpp"
#include "shardiff/judge/judgement.hpp"
#include "shardiff/judge/shard_match.hpp"
#include "shardiff/judge/side.hpp"

// Causes that are found without a reference.
namespace shardiff {

// Why an operand is not the same on both sides. Nothing if it is.
// In a model, activations are allowed to differ: an earlier layer answers for them.
[[nodiscard]] std::optional<Finding> explain_operand(const Evidence& evidence, const Side& sharded,
                                                     const Role& operand, const Tensor& expected,
                                                     bool in_model);

// Records what would make an inherited activation a fault after all. `gap` is between the sides.
void question_inheritance(const Side& sharded, const Role& operand, const Tensor& expected,
                          const Gap& gap, TensorJudgement& tensor);

[[nodiscard]] Finding finding_of(const ShardMatch& match);

// Why a result's bits differ when both sides are right.
[[nodiscard]] Finding explain_rounding(const Side& sharded, const Role& result,
                                       const TensorJudgement& tensor);

[[nodiscard]] Finding stored_in_two_dtypes(DType unsharded, DType sharded);
[[nodiscard]] Finding disagreeing_replicas(const Joined& held);

}  // namespace shardiff
