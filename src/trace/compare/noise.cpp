#include "noise.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "shardiff/capture/walks.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {

namespace {

struct EarlierSums {
  double count = 0;
  double sum = 0;
  double squares = 0;

  [[nodiscard]] double difference(const EarlierSums& other) const {
    const double norm = std::sqrt(squares);
    return count != other.count
               ? HUGE_VAL
               : std::max(std::abs(sum - other.sum) / std::max(norm, std::abs(sum)),
                          std::abs(std::sqrt(other.squares) - norm) / norm);
  }
};

using EarlierTensors = std::vector<std::pair<EarlierSums, std::vector<const StepEvent*>>>;

// Each rank's tensors, and those that the ranks have at one place in their order, joined.
EarlierTensors earlier_tensors(const StepGraph& graph) {
  EarlierTensors all;
  std::map<Index, Index> counts;
  std::map<Index, EarlierTensors::value_type> joined;
  for (const StepEvent& event : graph.events) {
    if (event.kind != StepEvent::Kind::earlier || !(event.squares > 0)) continue;
    const EarlierSums own{static_cast<double>(event.count), event.value, event.squares};
    all.push_back({own, {&event}});
    auto& [total, parts] = joined[counts[event.rank]++];
    if (std::ranges::count(parts, event.value, &StepEvent::value) == 0)
      total = {total.count + own.count, total.sum + own.sum, total.squares + own.squares};
    parts.push_back(&event);
  }
  for (const auto& [place, each] : joined) all.push_back(each);
  return all;
}

// Those that the other side has nearly, and not exactly, each with the noise that it brings.
std::map<Index, double> rounded_otherwise(const StepGraph& graph, const StepGraph& other_side) {
  const double unit = std::max(coarsest_unit(graph), coarsest_unit(other_side));
  const EarlierTensors theirs = earlier_tensors(other_side);
  std::map<const StepEvent*, double> nearest;
  for (const auto& [sums, events] : earlier_tensors(graph)) {
    double least = HUGE_VAL;
    for (const auto& other : theirs) least = std::min(least, sums.difference(other.first));
    for (const StepEvent* event : events) {
      double& own = nearest.try_emplace(event, least).first->second;
      own = std::min(own, least);
    }
  }
  std::map<Index, double> found;
  for (const auto& [event, difference] : nearest) {
    const double own_unit = unit_of(event->dtype);
    const double most =
        std::min(kRoundingsBeforeCapture * std::max(unit, own_unit), kLargestEarlierRounding);
    if (difference > kStartLimit && difference <= most)
      found[event->node] = std::max(kEndGrowth * difference, own_unit);
  }
  return found;
}

// Adds the tables whose twins are not the other side's. The same code has the same tables, or parts
// of them, and so the same twins unless some were fitted.
void add_own_tables(const StepGraph& graph, const StepGraph& other_side,
                    std::map<Index, double>& found) {
  const auto is_table = [](const StepEvent& event) {
    return event.kind == StepEvent::Kind::table && event.squares > 0;
  };
  const auto is_fitted = [&](const StepEvent& event) {
    return is_table(event) && event.rounding < unit_of(event.dtype);
  };
  if (!graph.is_other_implementation && std::ranges::none_of(graph.events, is_fitted) &&
      std::ranges::none_of(other_side.events, is_fitted))
    return;
  std::multimap<Index, const StepEvent*> theirs;
  for (const StepEvent& event : other_side.events | std::views::filter(is_table))
    theirs.emplace(event.count, &event);
  for (const StepEvent& event : graph.events | std::views::filter(is_table)) {
    const EarlierSums own{0, event.value, event.squares};
    const auto [first, last] = theirs.equal_range(event.count);
    const auto is_same = [&](const auto& each) {
      return each.second->rounding == event.rounding &&
             own.difference({0, each.second->value, each.second->squares}) <= kStartLimit;
    };
    if (std::none_of(first, last, is_same)) found[event.node] = event.rounding;
  }
}

// What a rank has just received, until it reaches an innermost module. A pipeline's stage has the
// name of the whole model, so its input only seems to have an equal in the reference.
std::set<Index> received_nodes(const StepGraph& graph) {
  using enum StepValue::Role;
  const std::set<Index> parents = parent_calls(graph);
  std::set<Index> found;
  for (const StepValue& value : graph.values) {
    if (!parents.contains(value.call) || (value.role != input && value.role != grad_output))
      continue;
    const auto& inputs = graph.nodes[value.node].inputs;
    if ((value.from.has_collective && value.from.values.empty()) ||
        (inputs.size() == 1 && found.contains(inputs.front())))
      found.insert(value.node);
  }
  return found;
}

}  // namespace

double coarsest_unit(const StepGraph& graph) {
  std::set<std::string> dtypes{"float32"};
  for (const StepValue& value : graph.values) dtypes.insert(value.dtype);
  for (const ShardSummary& piece : graph.ends) {
    if (piece.kind == ShardSummary::Kind::parameter) dtypes.insert(piece.dtype);
  }
  return unit_of(std::ranges::max(dtypes, {}, unit_of));
}

double twin_error_at_most(double real_error, double unit) {
  return kConditionMargin * real_error * std::sqrt(unit_roundoff(DType::fp64) / unit);
}

void Noise::include(const Noise& other) {
  size = std::max(size, other.size);
  lost = lost || other.lost;
}

double Noise::limit(double growth, double real_error) const {
  const double before = lost ? std::max(size, real_error) : size;
  return std::min(
      std::max({kTwinLimit, std::min(kTwinGrowth * before, kLargestTwinNoise), growth * before}),
      kLargestStepLimit);
}

NoiseSources::NoiseSources(const StepGraph& graph, const StepGraph& other_side,
                           const std::function<bool(const StepValue&)>& is_compared)
    : graph_(graph),
      earlier_(rounded_otherwise(graph, other_side)),
      exports_(std::ranges::count(graph.events, StepEvent::Kind::exported, &StepEvent::kind) > 0),
      ends_here_(graph.nodes.size()),
      reaching_(graph.nodes.size()) {
  add_own_tables(graph, other_side, earlier_);
  for (const auto& event : other_side.events) {
    if (event.kind == StepEvent::Kind::constant) other_constants_.insert(event.value);
  }
  for (const auto& event : graph.events) {
    if (brings_rounding(event)) reaching_[event.node] = {unit_of(event.dtype), loses_twin(event)};
  }
  for (const auto& [node, size] : earlier_) reaching_[node] = {size};
  const auto received = graph.has_twins ? received_nodes(graph) : std::set<Index>{};
  for (const auto& value : graph.values) {
    ends_here_[value.node] = is_compared(value) && !received.contains(value.node);
    reaching_[value.node] = {graph.weight_rounding};
    if (!graph.has_twins || graph.has_cached_prefix)
      reaching_[value.node] = {unit_of(value.dtype), true};
  }
  carry_along_edges();
}

// A node's noise can grow only a few times, once for each dtype, so this is linear in the edges.
void NoiseSources::carry_along_edges() {
  std::vector<Index> pending;
  for (Index node = 0; node < std::ssize(reaching_); ++node) {
    if (reaching_[node].size > 0 || reaching_[node].lost) pending.push_back(node);
  }
  const auto users = pending.empty() ? NodeLists{} : graph_.users();
  while (!pending.empty()) {
    const Index node = pending.back();
    pending.pop_back();
    if (ends_here_[node]) continue;
    for (const Index user : users[node]) {
      const Noise before = reaching_[user];
      reaching_[user].include(reaching_[node]);
      if (reaching_[user].size > before.size || reaching_[user].lost != before.lost)
        pending.push_back(user);
    }
  }
}

bool NoiseSources::loses_twin(const StepEvent& event) const {
  return event.kind == StepEvent::Kind::lost ||
         (event.kind == StepEvent::Kind::imported && exports_);
}

bool NoiseSources::brings_rounding(const StepEvent& event) const {
  return loses_twin(event) || earlier_.contains(event.node) ||
         (event.kind == StepEvent::Kind::constant && !other_constants_.contains(event.value));
}

Noise NoiseSources::in(const ShardSummary& piece) const {
  Noise noise = graph_.has_twins ? Noise{} : Noise{unit_of(piece.dtype), true};
  for (const auto* nodes : {&piece.arrived, &piece.inputs}) {
    for (const Index node : *nodes) noise.include(ends_here_[node] ? Noise{} : reaching_[node]);
  }
  return noise;
}

Noise NoiseSources::in_numbers(Index step) const {
  Noise noise;
  for (const auto& event : graph_.events) {
    if (event.step == step && !event.module && event.kind == StepEvent::Kind::constant &&
        brings_rounding(event))
      noise.include({unit_of(event.dtype)});
  }
  return noise;
}

Noise NoiseSources::in_update(Index step, const std::string& dtype) const {
  const bool lost = !graph_.has_twins || std::ranges::any_of(graph_.events, [&](const auto& event) {
    return loses_twin(event) && event.step == step && !event.module && !event.backward;
  });
  return lost ? Noise{unit_of(dtype), true} : Noise{};
}

}  // namespace shardiff
