#include "noise.hpp"

#include <algorithm>

#include "shardiff/trace/limits.hpp"

namespace shardiff {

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
      exports_(std::ranges::count(graph.events, StepEvent::Kind::exported, &StepEvent::kind) > 0),
      ends_here_(graph.nodes.size()),
      reaching_(graph.nodes.size()) {
  for (const auto& event : other_side.events) {
    if (event.kind == StepEvent::Kind::constant) other_constants_.insert(event.value);
  }
  for (const auto& event : graph.events) {
    if (brings_rounding(event)) reaching_[event.node] = {unit_of(event.dtype), loses_twin(event)};
  }
  for (const auto& value : graph.values) {
    ends_here_[value.node] = is_compared(value);
    if (!graph.has_twins) reaching_[value.node] = {unit_of(value.dtype), true};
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
  return loses_twin(event) ||
         (event.kind == StepEvent::Kind::constant && !other_constants_.contains(event.value));
}

Noise NoiseSources::in(const ShardSummary& gradient) const {
  Noise noise = graph_.has_twins ? Noise{} : Noise{unit_of(gradient.dtype), true};
  for (const auto* nodes : {&gradient.arrived, &gradient.inputs}) {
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
