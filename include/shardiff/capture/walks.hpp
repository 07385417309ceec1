#pragma once

#include <functional>
#include <limits>

#include "shardiff/capture/graph.hpp"

// Questions that one graph answers by itself.
namespace shardiff {

// The values that any of `sources` came from, those included. `passes` says which to go beyond.
[[nodiscard]] std::set<Index> ancestors_of(const StepGraph& graph, std::vector<Index> sources,
                                           const std::function<bool(Index)>& passes);

// The nearest values that feed any of these nodes on their own ranks, through no collective.
[[nodiscard]] std::set<Index> local_sources(const StepGraph& graph,
                                            const std::vector<Index>& nodes);

// The calls that have others inside them.
[[nodiscard]] std::set<Index> parent_calls(const StepGraph& graph);

// The operators that feed a node, directly or as a module's input or output.
[[nodiscard]] std::vector<Index> operators_before(const StepGraph& graph, Index node);

// Whether a collective on more than a single number made the gradient, since its module or
// `since_arrival` at its parameter. One that is declared a partial sum counts too.
[[nodiscard]] bool was_reduced(const StepGraph& graph, const ShardSummary& gradient,
                               bool since_arrival);

// Whether a collective gets the node's result within so many operators of the same pass, none of
// which has fewer than `least` elements.
[[nodiscard]] bool next_collective(const StepGraph& graph, const NodeLists& users, Index node,
                                   Index least,
                                   Index operators = std::numeric_limits<Index>::max());

// The collective that adds up the node's result, or a copy of it, with other ranks'. Or null.
[[nodiscard]] const StepCollective* sum_of_copy(const StepGraph& graph, Index node);

struct LossTerm {
  double value = 0;  // as it enters the loss
  Index node = 0;
};
// Goes back through the single numbers that a loss is made of, and splits it at each sum. None if
// no one operator made it.
[[nodiscard]] std::vector<LossTerm> terms_of_number(const StepGraph& graph, Index node);

[[nodiscard]] Index outermost_call(const StepGraph& graph, Index call);

// Whether the integers that a module was given mostly count up, as positions do.
[[nodiscard]] bool takes_positions(const ModuleCall& call);

// The extents in which an index may be a token's id, and so must stay out of a report.
[[nodiscard]] std::set<Index> vocabulary_sizes(const StepGraph& graph);

}  // namespace shardiff
