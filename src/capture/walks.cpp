#include "shardiff/capture/walks.hpp"

#include <algorithm>

namespace shardiff {

std::set<Index> ancestors_of(const StepGraph& graph, std::vector<Index> sources,
                             const std::function<bool(Index)>& passes) {
  std::set<Index> found;
  while (!sources.empty()) {
    const Index value = sources.back();
    sources.pop_back();
    if (!found.insert(value).second || !passes(value)) continue;
    const auto& earlier = graph.values[value].from.values;
    sources.insert(sources.end(), earlier.begin(), earlier.end());
  }
  return found;
}

std::vector<Index> operators_before(const StepGraph& graph, Index node) {
  std::vector<Index> found;
  std::set<Index> seen;
  for (std::vector<Index> pending = graph.nodes[node].inputs; !pending.empty();) {
    const Index input = pending.back();
    pending.pop_back();
    const StepNode& each = graph.nodes[input];
    if (!seen.insert(input).second) continue;
    if (each.is_operator()) found.push_back(input);
    if (each.kind == StepNode::Kind::value)
      pending.insert(pending.end(), each.inputs.begin(), each.inputs.end());
  }
  return found;
}

Index outermost_call(const StepGraph& graph, Index call) {
  while (graph.calls[call].parent >= 0) call = graph.calls[call].parent;
  return call;
}

bool takes_positions(const ModuleCall& call) {
  if (!call.indices) return false;
  Index rising = 0;
  for (Index i = 1; i < call.indices->size(); ++i)
    rising += call.indices->at(i) == call.indices->at(i - 1) + 1 ? 1 : 0;
  return 2 * rising >= call.indices->size() - 1;
}

std::set<Index> vocabulary_sizes(const StepGraph& graph) {
  std::set<std::string> embeddings;
  for (const auto& call : graph.calls) {
    const bool has_ids = call.indices && (call.indices->size() == 1 || !takes_positions(call));
    if (call.tokens || has_ids) embeddings.insert(call.module);
  }
  std::set<Index> sizes = graph.vocabulary;
  if (embeddings.empty()) return sizes;
  for (const auto& piece : graph.ends) {
    if (piece.kind == ShardSummary::Kind::parameter && piece.shape.size() == 2 &&
        std::ranges::any_of(piece.names,
                            [&](const auto& name) { return embeddings.contains(owner_of(name)); }))
      sizes.insert(piece.shape.front());
  }
  // The logits may be wider than the embedding, or the model may have none.
  for (const auto& value : graph.values) {
    const bool enters = std::ranges::none_of(value.from.values, [&](Index source) {
      return graph.values[source].is_backward() && !graph.values[source].is_scalar();
    });
    if (value.role == StepValue::Role::grad_output && enters) sizes.insert(value.width());
  }
  return sizes;
}

}  // namespace shardiff
