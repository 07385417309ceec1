#include "shardiff/capture/walks.hpp"

#include <algorithm>
#include <cmath>

namespace shardiff {
namespace {

constexpr Index kMostLossOperators = 12;  // in a row. Paths that join again multiply the work

void add_terms(const StepGraph& graph, Index node, double weight, Index depth,
               std::vector<LossTerm>& terms) {
  constexpr double kSameSum = 1e-7;
  const auto value = [&](Index each) {
    return graph.nodes[each].sums.value_or(OperatorSums{}).sum;
  };
  auto inputs = operators_before(graph, node);
  std::ranges::sort(inputs);
  double total = 0;
  for (const Index input : inputs) total += value(input);
  const bool are_numbers = depth > 0 && std::ranges::all_of(inputs, [&](Index input) {
                             const auto& sums = graph.nodes[input].sums;
                             return sums && element_count(sums->shape) == 1;
                           });
  const bool is_sum =
      inputs.size() > 1 && std::abs(total - value(node)) <= kSameSum * std::abs(total);
  if (are_numbers && is_sum) {
    for (const Index input : inputs) add_terms(graph, input, weight, depth - 1, terms);
    return;
  }
  // A factor on a sum belongs to each of its terms.
  std::vector<LossTerm> inner;
  if (!are_numbers || value(node) == 0) inputs.clear();
  for (const Index input : inputs) {
    if (inner.size() < 2 && value(input) != 0)
      add_terms(graph, input, weight * value(node) / value(input), depth - 1, inner = {});
  }
  if (inner.size() < 2) inner = {{weight * value(node), node}};
  terms.insert(terms.end(), inner.begin(), inner.end());
}

}  // namespace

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

std::set<Index> local_sources(const StepGraph& graph, const std::vector<Index>& nodes) {
  std::set<Index> values;
  std::set<Index> seen;
  for (std::vector<Index> pending = nodes; !pending.empty();) {
    const StepNode& node = graph.nodes[pending.back()];
    pending.pop_back();
    for (const Index input : node.inputs) {
      const StepNode& each = graph.nodes[input];
      if (each.kind == StepNode::Kind::collective || !seen.insert(input).second) continue;
      if (each.kind == StepNode::Kind::value && each.record >= 0) {
        values.insert(each.record);
      } else {
        pending.push_back(input);
      }
    }
  }
  return values;
}

std::set<Index> parent_calls(const StepGraph& graph) {
  std::set<Index> parents;
  for (const ModuleCall& call : graph.calls) parents.insert(call.parent);
  return parents;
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

bool was_reduced(const StepGraph& graph, const ShardSummary& gradient, bool since_arrival) {
  // The program may add up what it gathers or receives.
  const auto can_add_up = [](const StepCollective& each) {
    return each.ranks.size() > 1 && !each.takes_extreme && !each.is_broadcast;
  };
  std::set<Index> seen;
  if (since_arrival) seen.insert(gradient.arrived.begin(), gradient.arrived.end());
  for (std::vector<Index> pending = gradient.unclipped; !pending.empty();) {
    const StepNode& node = graph.nodes[pending.back()];
    const bool is_new = seen.insert(pending.back()).second;
    pending.pop_back();
    if (!is_new) continue;
    const bool is_number = node.sums && element_count(node.sums->shape) == 1 && gradient.count > 1;
    const bool is_forward = graph.has_operators() && node.phase == StepNode::Phase::forward;
    if (is_number || is_forward) continue;
    if (node.kind == StepNode::Kind::collective &&
        (node.record < 0 || can_add_up(graph.collectives[node.record])))
      return true;
    if (node.is_operator()) pending.insert(pending.end(), node.inputs.begin(), node.inputs.end());
  }
  return !gradient.partial.empty();
}

bool next_collective(const StepGraph& graph, const NodeLists& users, Index node, Index least,
                     Index operators) {
  const bool is_backward = graph.nodes[node].phase == StepNode::Phase::backward;
  std::set<Index> seen;
  for (std::vector<std::pair<Index, Index>> pending{{node, 0}}; !pending.empty();) {
    const auto [from, depth] = pending.back();
    pending.pop_back();
    for (const Index user : users[from]) {
      const StepNode& each = graph.nodes[user];
      if (!is_backward && each.phase == StepNode::Phase::backward) continue;
      if (each.kind == StepNode::Kind::collective) return true;
      const bool is_smaller = each.sums && element_count(each.sums->shape) < least;
      if (each.kind != StepNode::Kind::exchange && !is_smaller && depth < operators &&
          seen.insert(user).second)
        pending.emplace_back(user, depth + 1);
    }
  }
  return false;
}

const StepCollective* sum_of_copy(const StepGraph& graph, Index node) {
  constexpr Index kFurthest = 64;  // nodes
  const auto& sums = graph.nodes[node].sums;
  std::set<Index> copies{node};
  for (Index next = node + 1; sums && next < std::min(node + kFurthest, std::ssize(graph.nodes));
       ++next) {
    const StepNode& each = graph.nodes[next];
    if (std::ranges::none_of(each.inputs, [&](Index input) { return copies.contains(input); }))
      continue;
    if (each.kind == StepNode::Kind::collective && each.record >= 0)
      return graph.collectives[each.record].adds ? &graph.collectives[each.record] : nullptr;
    if (!each.sums || std::abs(each.sums->squares - sums->squares) <= 1e-12 * sums->squares)
      copies.insert(next);
  }
  return nullptr;
}

std::vector<LossTerm> terms_of_number(const StepGraph& graph, Index node) {
  const auto makers =
      graph.nodes[node].is_operator() ? std::vector{node} : operators_before(graph, node);
  std::vector<LossTerm> terms;
  if (makers.size() == 1) add_terms(graph, makers.front(), 1, kMostLossOperators, terms);
  return terms;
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
