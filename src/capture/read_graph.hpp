#pragma once

#include "shardiff/capture/graph.hpp"
#include "shardiff/config/json.hpp"

// From one rank's file to its part of the graph. All of these throw InputError if it is damaged.
namespace shardiff {

inline constexpr Index kMostSteps = 1'000'000;

// The index itself, if it is below `count`.
Index within(Index index, Index count, std::string_view what);

// A rank's nodes, with the numbers that they have in its file.
[[nodiscard]] std::vector<StepNode> read_nodes(const TensorMap& tensors);
// Likewise, from a `step` of format 2, which it turns into one of format 3.
[[nodiscard]] std::vector<StepNode> upgrade_format_2(Json& step);

void add_rank(StepGraph& graph, const Json& manifest, std::vector<StepNode> nodes,
              const TensorMap& tensors);

// The tensor /probes, which must have that many.
[[nodiscard]] std::vector<Sketch> sketches_in(const TensorMap& tensors, std::size_t count);
// Of the rank that was added last, if it has one.
void add_plain_run(StepGraph& graph, const Json& step, const std::string& capture_file);

}  // namespace shardiff
