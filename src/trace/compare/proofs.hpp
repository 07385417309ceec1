#pragma once

#include "../context.hpp"

// Faults that the graph shows by itself, and no value does. All but the last two need only one run.
namespace shardiff {

// The first tensor that was used while a collective, or another stream, still had it.
[[nodiscard]] std::optional<StepFault> first_race(const StepGraph& graph, std::size_t side);

// Parameters by name, with the pieces of each that are known to be replicas.
using Replicas = std::vector<std::pair<std::string, Whole>>;
// Without a reference, equal pieces may also be shards of a constant, or experts that began alike.
[[nodiscard]] Replicas replicas_in(const StepGraph& graph, const ShardIndex& index);
// The first whose gradients or updates differ.
[[nodiscard]] std::optional<StepFault> fault_in_replicas(const StepGraph& graph,
                                                         const ShardIndex& index,
                                                         const Replicas& replicas);

// Integers that only one side has rounded. The capture went on with the right ones.
[[nodiscard]] std::optional<StepFault> rounded_integers(const Matcher& matcher);

// A bias of zeros that several ranks add before their sum. Its gradient is right all the same.
[[nodiscard]] std::optional<StepFault> repeated_zero_bias(const DiagnosisContext& context,
                                                          const SharedParameter& parameter);

}  // namespace shardiff
