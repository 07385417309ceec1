#include "trials.hpp"

#include <algorithm>

namespace shardiff {

std::pair<double, double> confidence_interval(Index events, Index trials) {
  constexpr double kZ = 1.959964;
  const auto n = static_cast<double>(trials);
  const auto k = static_cast<double>(events);
  const double centre = (k + (kZ * kZ / 2)) / (n + (kZ * kZ));
  const double half = kZ * std::sqrt((k * (n - k) / n) + (kZ * kZ / 4)) / (n + (kZ * kZ));
  return {events == 0 ? 0 : centre - half, events == trials ? 1 : centre + half};
}

void Trials::add(const Judgement& judgement, Index seed) {
  ++count_;
  bool failed = false;
  bool differs = false;
  for (const auto& tensor : judgement.tensors) {
    differs = differs || tensor.difference.different > 0;
    if (!tensor.is_result) continue;
    failed = failed || tensor.difference.mismatched > 0;
    failures_[tensor.name] += tensor.difference.mismatched > 0 ? 1 : 0;
    if (tensor.suggested && tensor.difference.different > 0) widen(tensor.name, *tensor.suggested);
  }
  bits_differ_ += differs ? 1 : 0;
  failed_ += failed ? 1 : 0;
  faulty_ += is_fault(judgement.verdict) ? 1 : 0;
  if (!failed || !is_pass(judgement.verdict)) return;
  if (by_rounding_++ == 0) failing_seed_ = seed;
}

void Trials::widen_suggestions(Judgement& judgement) const {
  for (auto& tensor : judgement.tensors) {
    if (tensor.suggested && widest_.contains(tensor.name))
      tensor.suggested = widest_.at(tensor.name);
  }
}

TrialsEntry Trials::entry(Index reported_seed) const {
  const auto [low, high] = confidence_interval(by_rounding_, count_);
  return {.count = count_,
          .bits_differ = bits_differ_,
          .failed = failed_,
          .faulty = faulty_,
          .failed_by_rounding = by_rounding_,
          .rate = static_cast<double>(by_rounding_) / static_cast<double>(count_),
          .interval = {low, high},
          .failing_seed = by_rounding_ > 0 ? std::optional(failing_seed_) : std::nullopt,
          .reported_seed = reported_seed,
          .failed_by_tensor = failures_};
}

void Trials::widen(const std::string& name, const Suggestion& next) {
  Suggestion& widest = widest_.try_emplace(name, next).first->second;
  widest = {std::max(widest.rtol, next.rtol), std::max(widest.atol, next.atol),
            std::max(widest.catches, next.catches)};
}

}  // namespace shardiff
