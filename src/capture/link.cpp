// Joins the ranks' nodes where they communicate, and finds what lies just before each value.
#include <algorithm>
#include <utility>

#include "shardiff/capture/graph.hpp"

namespace shardiff {
namespace {

constexpr auto kCast = static_cast<std::size_t>(StepEvent::Kind::cast);

Index add_exchange(StepGraph& graph) {
  graph.nodes.push_back({.rank = -1, .kind = StepNode::Kind::exchange});
  return std::ssize(graph.nodes) - 1;
}

void join_collectives(StepGraph& graph) {
  std::map<std::string, Index> exchanges;
  for (const StepCollective& each : graph.collectives) {
    const auto [entry, is_new] = exchanges.try_emplace(each.key);
    if (is_new) entry->second = add_exchange(graph);
    auto& own = graph.nodes[each.node].inputs;
    auto& sent = graph.nodes[entry->second].inputs;
    if (each.sends) sent.insert(sent.end(), own.begin(), own.end());
    if (each.receives) own.push_back(entry->second);
  }
}

// Format 2 does not say what a collective carried, so it may bring a twin that any rank lost. A
// rank that loses its own has counted that.
void join_unknown_collectives(StepGraph& graph) {
  std::set<Index> losing_ranks;
  const Index exchange = add_exchange(graph);
  for (const StepEvent& event : graph.events) {
    if (event.kind == StepEvent::Kind::lost) losing_ranks.insert(event.rank);
    if (event.kind == StepEvent::Kind::lost || event.kind == StepEvent::Kind::imported)
      graph.nodes[exchange].inputs.push_back(event.node);
  }
  for (StepNode& node : graph.nodes) {
    if (node.kind == StepNode::Kind::collective && node.record < 0 &&
        !losing_ranks.contains(node.rank))
      node.inputs.push_back(exchange);
  }
}

// Looks back along one rank's edges, and never beyond a recorded value.
class AncestryFinder {
 public:
  explicit AncestryFinder(const StepGraph& graph)
      : graph_(graph), nodes_(graph.nodes), events_(nodes_.size()), visits_(nodes_.size()) {
    follow_events();
    // What a rank rounds before it sends it arrives rounded.
    for (std::size_t number = 0; number < nodes_.size(); ++number) {
      if (nodes_[number].kind != StepNode::Kind::exchange) continue;
      Ancestry sent;
      add_events(nodes_[number].inputs, sent);
      events_[number].events[kCast] = sent.events[kCast];
    }
    if (graph.rank_count() > 1) follow_events();
  }

  void add_events(const std::vector<Index>& inputs, Ancestry& to) const {
    for (const Index input : inputs) graph_.add_events(events_[input], to);
  }

  [[nodiscard]] Ancestry before(std::vector<Index> pending) {
    Ancestry from;
    add_events(pending, from);
    for (++walk_; !pending.empty();) {
      const Index number = pending.back();
      pending.pop_back();
      const StepNode& node = nodes_[number];
      if (std::exchange(visits_[number], walk_) == walk_ || node.kind == StepNode::Kind::exchange)
        continue;
      if (is_value(node)) {
        from.values.push_back(node.record);
      } else {
        pending.insert(pending.end(), node.inputs.begin(), node.inputs.end());
      }
    }
    std::ranges::sort(from.values);
    return from;
  }

 private:
  void follow_events() {
    for (std::size_t number = 0; number < nodes_.size(); ++number) {
      const StepNode& node = nodes_[number];
      if (node.kind == StepNode::Kind::exchange || is_value(node)) continue;
      Ancestry& own = events_[number];
      add_events(node.inputs, own);
      own.has_collective = own.has_collective || node.kind == StepNode::Kind::collective;
      if (node.kind == StepNode::Kind::event && node.record >= 0)
        own.events[static_cast<std::size_t>(graph_.events[node.record].kind)] = node.record + 1;
    }
  }

  // One without a record belongs to a trial pass that was dropped.
  static bool is_value(const StepNode& node) {
    return node.kind == StepNode::Kind::value && node.record >= 0;
  }

  const StepGraph& graph_;
  const std::vector<StepNode>& nodes_;
  std::vector<Ancestry> events_;  // up to each node, and without values
  std::vector<Index> visits_;     // the last walk that reached each node
  Index walk_ = 0;
};

}  // namespace

void link_graph(StepGraph& graph) {
  join_collectives(graph);
  join_unknown_collectives(graph);
  find_ancestries(graph);
}

void find_ancestries(StepGraph& graph) {
  for (ModuleCall& call : graph.calls) call.first_value = -1;
  for (Index number = std::ssize(graph.values) - 1; number >= 0; --number)
    graph.calls[graph.values[number].call].first_value = number;
  AncestryFinder finder(graph);
  for (StepValue& value : graph.values) {
    const auto& inputs = graph.nodes[value.node].inputs;
    value.from = finder.before(inputs);
    // A tensor that is only handed on keeps its cast. What a pipeline's stage receives has its
    // equal in the reference only once it reaches a module within.
    if (value.from.values.size() != 1) continue;
    const StepValue& earlier = graph.values[value.from.values.front()];
    if (inputs == std::vector{earlier.node}) value.from.events[kCast] = earlier.from.events[kCast];
  }
  for (ShardSummary& end : graph.ends) {
    if (end.kind == ShardSummary::Kind::state) end.from = finder.before(end.inputs);
    if (end.kind != ShardSummary::Kind::gradient) continue;
    end.from = finder.before(end.arrived);
    finder.add_events(end.inputs, end.from);
  }
}

}  // namespace shardiff
