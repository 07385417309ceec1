#include "noise.hpp"

#include <algorithm>

#include "shardiff/judge/thresholds.hpp"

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

NoiseSources::NoiseSources(const Steps& steps, const Steps& other_side)
    : steps_(steps), by_rank_(steps.rank_count()) {
  for (const auto& event : other_side.events) {
    if (event.kind == StepEvent::Kind::constant) other_constants_.insert(event.value);
  }
  exports_ = std::ranges::count(steps.events, StepEvent::Kind::exported, &StepEvent::kind) > 0;
  for (const auto& event : steps.events) {
    if (loses_twin(event)) by_rank_[event.rank].include({unit_of(event.dtype), true});
  }
  for (const Noise& noise : by_rank_) anywhere_.include(noise);
}

bool NoiseSources::loses_twin(const StepEvent& event) const {
  return event.kind == StepEvent::Kind::lost ||
         (event.kind == StepEvent::Kind::imported && exports_);
}

bool NoiseSources::brings_rounding(const StepEvent& event) const {
  return loses_twin(event) ||
         (event.kind == StepEvent::Kind::constant && !other_constants_.contains(event.value));
}

Noise NoiseSources::entering(const Ancestry& from, const std::string& dtype, Index rank) const {
  if (!steps_.has_twins) return {unit_of(dtype), true};
  Noise noise;
  for (const Index number : from.events) {
    const StepEvent& event = steps_.events[number];
    if (brings_rounding(event)) noise.include({unit_of(event.dtype), loses_twin(event)});
    // A collective may bring a twin that another rank lost. A rank that loses its own has counted
    // that.
    if (event.kind == StepEvent::Kind::collective && !by_rank_[rank].lost) noise.include(anywhere_);
  }
  return noise;
}

Noise NoiseSources::in_numbers(Index step) const {
  Noise noise;
  for (const auto& event : steps_.events) {
    if (event.step == step && !event.module && event.kind == StepEvent::Kind::constant &&
        brings_rounding(event))
      noise.include({unit_of(event.dtype)});
  }
  return noise;
}

Noise NoiseSources::in_update(Index step, const std::string& dtype) const {
  const bool lost = !steps_.has_twins || std::ranges::any_of(steps_.events, [&](const auto& event) {
    return loses_twin(event) && event.step == step && !event.module && !event.backward;
  });
  return lost ? Noise{unit_of(dtype), true} : Noise{};
}

}  // namespace shardiff
