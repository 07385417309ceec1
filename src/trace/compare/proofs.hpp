#pragma once

#include "../context.hpp"

// Faults that the graph shows by itself, and no value does.
namespace shardiff {

// At a node's own line.
[[nodiscard]] StepFault fault_at_node(const StepGraph& graph, Index number, std::size_t side,
                                      std::string tensor, StepCause cause);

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

// random_numbers.cpp. Ranks that did the very same work, and then reduced their gradients. Only
// under verify, since a test may do that on purpose.
[[nodiscard]] std::optional<StepFault> duplicate_samples(const StepGraph& graph);
// The reference noticed that as it took over the ranks' numbers.
[[nodiscard]] std::optional<StepFault> duplicate_noise(const StepGraph& reference);
// Replicas of a tensor, or a recomputation, that drew another mask.
[[nodiscard]] std::optional<StepFault> other_masks(const StepGraph& graph);
[[nodiscard]] bool has_same_masks(const StepGraph& graph);
[[nodiscard]] std::optional<StepFault> other_dropout_rate(const Matcher& matcher);

// Integers that only one side has rounded. The capture went on with the right ones.
[[nodiscard]] std::optional<StepFault> rounded_integers(const Matcher& matcher);

// A bias of zeros that several ranks add before their sum. Its gradient is right all the same.
[[nodiscard]] std::optional<StepFault> repeated_zero_bias(const DiagnosisContext& context,
                                                          const SharedParameter& parameter);

}  // namespace shardiff
