#include "proofs.hpp"

#include <algorithm>

#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

using enum StepEvent::Kind;

const StepEvent* first_of(const StepGraph& graph, std::initializer_list<StepEvent::Kind> kinds) {
  const StepEvent* first = nullptr;
  for (const StepEvent& event : graph.events) {
    if (std::ranges::count(kinds, event.kind) > 0 && (first == nullptr || event.step < first->step))
      first = &event;
  }
  return first;
}

std::vector<Index> ranks_with(const StepGraph& graph, const StepEvent& like) {
  std::set<Index> ranks;
  for (const StepEvent& event : graph.events) {
    if (event.kind == like.kind && event.what == like.what) ranks.insert(event.rank);
  }
  return {ranks.begin(), ranks.end()};
}

// Whether the ranks split the work on one sample between them, as far as a forward pass shows.
bool has_collectives_in_modules(const StepGraph& graph) {
  return !graph.has_operators() || std::ranges::any_of(graph.collectives, [&](const auto& each) {
    const StepNode& node = graph.nodes[each.node];
    return node.call >= 0 && !node.inputs.empty() &&
           (node.phase == StepNode::Phase::forward || node.phase == StepNode::Phase::backward);
  });
}

struct Disagreement {
  double difference;
  const ShardSummary* piece;
  std::vector<Index> ranks;
};

std::optional<Disagreement> disagreement_in(const StepGraph& graph, const Whole& start,
                                            const ShardList& pieces) {
  if (pieces.empty() || std::ranges::any_of(pieces, &ShardSummary::absent)) return std::nullopt;
  const Whole whole = add_up(graph, start, pieces);
  const bool is_exact =
      graph.has_twins && std::ranges::count(graph.events, lost, &StepEvent::kind) == 0;
  // Ranks that each compute all of a gradient may add its terms in other orders.
  const double limit =
      is_exact ? kLargestTwinNoise
               : std::min(kLostPrecision * unit_of(whole.first().dtype), kLargestStepLimit);
  const double noise =
      std::sqrt(whole.sums.totals.error_squares) * (is_exact ? kLargestTwinNoise : 1);
  const auto classes = equal_classes(whole, (limit * whole.size()) + noise);
  for (const auto& equal : classes) {
    const WeightedShard& own = *equal.front();
    const auto other = std::ranges::find_if(classes, [&](const auto& each) {
      return &each != &equal && each.front()->replica_class == own.replica_class;
    });
    if (other == classes.end() ||
        std::ssize(equal) % std::max<Index>(std::llround(1 / own.weight), 1) == 0)
      continue;
    return Disagreement{
        distance(own.sums.by_position, other->front()->sums.by_position) / whole.size(),
        own.piece,
        {own.piece->rank, other->front()->piece->rank}};
  }
  return std::nullopt;
}

StepFault replica_fault(const StepGraph& graph, const std::string& name,
                        const Disagreement& found) {
  const ShardSummary& piece = *found.piece;
  const bool is_gradient = piece.kind == ShardSummary::Kind::gradient;
  StepFault fault{is_gradient ? in_module(owner_of(name)) : Place{Place::Kind::optimizer},
                  name + (is_gradient ? ".grad" : ""),
                  is_gradient ? StepPass::backward : StepPass::update, piece.step + 1, found.ranks};
  if (is_gradient) fault.difference = found.difference;
  fault.cause =
      is_gradient && graph.has_twins && !was_reduced(graph, piece, false)
          ? StepCause{Cause::missing_reduction, Basis::recomputed, why::NeverSent{}}
          : StepCause{Cause::replicas_disagree, Basis::recomputed, why::ReplicasDrifted{}};
  if (graph.has_operators() && !piece.unclipped.empty()) {
    const StepNode& node = graph.nodes[piece.unclipped.back()];
    fault.source = {node.is_operator() ? FaultSource::Kind::last : FaultSource::Kind::call,
                    graph.operators[node.name]};
    fault.source->frames[kCandidate] = graph.frames_of(node.stack);
  }
  return fault;
}

}  // namespace

StepFault fault_at_node(const StepGraph& graph, Index number, std::size_t side, std::string tensor,
                        StepCause cause) {
  const StepNode& node = graph.nodes[number];
  constexpr std::array kOutside{Place::Kind::loss, Place::Kind::loss, Place::Kind::gradients,
                                Place::Kind::optimizer};
  constexpr std::array kPasses{StepPass::forward, StepPass::backward, StepPass::backward,
                               StepPass::update};
  const auto phase = static_cast<std::size_t>(node.phase);
  StepFault fault{node.call < 0 ? Place{kOutside[phase]} : in_module(graph.module_of(node)),
                  std::move(tensor),
                  kPasses[phase],
                  node.step + 1,
                  {node.rank}};
  fault.side = side;
  fault.cause = std::move(cause);
  if (node.call >= 0) fault.class_name = graph.calls[node.call].class_name;
  FaultSource source{FaultSource::Kind::use};
  source.frames[side] = graph.frames_of(node.stack);
  if (!source.frames[side].empty()) fault.source = std::move(source);
  return fault;
}

std::optional<StepFault> first_race(const StepGraph& graph, std::size_t side) {
  const StepEvent* event = first_of(graph, {early_read, early_write});
  if (event == nullptr || !event->after) return std::nullopt;
  const auto frames = graph.frames_of(graph.nodes[*event->after].stack);
  why::Race race{event->kind == early_write, event->what};
  if (!frames.empty()) race.started_at = frames.front();
  StepFault fault =
      fault_at_node(graph, event->node, side, "", {Cause::missing_wait, Basis::recomputed, race});
  fault.ranks = ranks_with(graph, *event);
  return fault;
}

Replicas replicas_in(const StepGraph& graph, const ShardIndex& index) {
  Replicas all;
  bool has_shards = false;
  for (const ShardSummary& piece : graph.ends) {
    if (piece.kind != ShardSummary::Kind::parameter) continue;
    const ShardList& pieces = index.starts().at(piece.names.front());
    if (pieces.front() != &piece) continue;
    const Whole& whole = all.emplace_back(piece.names.front(), distinct_starts(pieces)).second;
    has_shards = has_shards || whole.count > static_cast<double>(piece.count) + 0.5;
  }
  const bool shares_samples =
      has_collectives_in_modules(graph) && (graph.has_operators() || has_shards);
  std::erase_if(all, [&](const auto& entry) {
    const Whole& whole = entry.second;
    const auto is_placed_alike = [&](const WeightedShard& each) {
      const auto& first = whole.held[each.replica_class].piece->placement;
      return first && each.piece->placement && each.piece->placement->offset == first->offset;
    };
    return !std::ranges::all_of(whole.held, is_placed_alike) &&
           (shares_samples || (has_shards && is_constant(whole.sums)));
  });
  return all;
}

std::optional<StepFault> fault_in_replicas(const StepGraph& graph, const ShardIndex& index,
                                           const Replicas& replicas) {
  using enum ShardSummary::Kind;
  const Index steps = graph.step_count();
  for (Index step = 0; step < steps; ++step) {
    std::optional<StepFault> in_updates;
    for (const auto& [name, start] : replicas) {
      const ShardList gradients = index.later(start, gradient, step);
      const auto updates = disagreement_in(graph, start, index.later(start, update, step));
      if (updates && !in_updates) in_updates = replica_fault(graph, name, *updates);
      // An optimizer may reduce them itself, or have no use for them.
      if (index.has(update, step) && !updates) continue;
      if (const auto found = disagreement_in(graph, start, gradients))
        return replica_fault(graph, name, *found);
    }
    if (in_updates) return in_updates;
  }
  return std::nullopt;
}

std::optional<StepFault> rounded_integers(const Matcher& matcher) {
  const std::array events{first_of(matcher.reference, {rounded_integer}),
                          first_of(matcher.candidate, {rounded_integer})};
  if ((events[0] == nullptr) == (events[1] == nullptr) || !matcher.has_twins()) return std::nullopt;
  const std::size_t side = events[kCandidate] != nullptr ? kCandidate : kReference;
  const StepEvent& event = *events[side];
  StepFault fault = fault_at_node(
      matcher.side(side), event.node, side, "",
      {Cause::low_precision_operands, Basis::recomputed, why::RoundedIntegers{event.dtype}});
  fault.ranks = ranks_with(matcher.side(side), event);
  return fault;
}

std::optional<StepFault> repeated_zero_bias(const DiagnosisContext& context,
                                            const SharedParameter& parameter) {
  const StepGraph& graph = context.matcher.candidate;
  const auto is_added_replica = [&](const WeightedShard& each) {
    return !each.piece->broadcast_in.empty() && each.weight < 1;
  };
  if (std::ranges::count_if(parameter.candidate.held, is_added_replica) < 2) return std::nullopt;
  // One that is added to a mean, or to each rank's own tokens, has a gradient that is reduced.
  const auto gradients =
      context.pieces[kCandidate].later(parameter.candidate, ShardSummary::Kind::gradient, 0);
  if (gradients.empty() || std::ranges::any_of(gradients, [&](const auto* piece) {
        return was_reduced(graph, *piece, true);
      }))
    return std::nullopt;
  std::map<std::string, std::vector<Index>> nodes_by_collective;
  for (const WeightedShard& each : parameter.candidate.held) {
    for (const Index node : each.piece->broadcast_in) {
      if (const StepCollective* sum = sum_of_copy(graph, node))
        nodes_by_collective[sum->key].push_back(node);
    }
  }
  for (const auto& [key, nodes] : nodes_by_collective) {
    if (graph.nodes[nodes.front()].rank == graph.nodes[nodes.back()].rank) continue;
    StepFault fault = fault_at_node(
        graph, nodes.front(), kCandidate, parameter.name,
        {Cause::bias_per_rank, Basis::recomputed, why::RepeatedBias{std::ssize(nodes), true}});
    fault.ranks.clear();
    for (const Index node : nodes) fault.ranks.push_back(graph.nodes[node].rank);
    return fault;
  }
  return std::nullopt;
}

}  // namespace shardiff
