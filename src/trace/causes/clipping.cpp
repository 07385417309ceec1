// Tells a clip's fault from the factors that it applied, and the norms that it could have seen.
#include <fmt/format.h>

#include <cmath>

#include "causes.hpp"
#include "hypotheses.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

Finding clips_by_own_norm() {
  return {Cause::missing_reduction,
          "each rank clips by the norm of its own gradients",
          {},
          "All-reduce the squared norm over the ranks that hold other shards, and clip by the root "
          "of that."};
}

}  // namespace

StepFault clip_fault(const Scene& scene) {
  double whole = 0;
  double own_factor = 1;
  std::map<Index, double> local;
  std::map<Index, double> factors;
  for (const auto& parameter : scene.parameters) {
    const auto pair = scene.wholes(parameter, EndPiece::Kind::gradient, scene.step);
    if (pair[0].held.empty()) continue;
    whole += pair[0].sums.totals.squares;
    own_factor = std::min(own_factor, pair[0].held.front().piece->clip);
    for (const auto& each : pair[1].held) {
      local[each.piece->rank] += each.sums.totals.squares;
      if (!each.piece->absent) factors[each.piece->rank] = each.piece->clip;
    }
  }
  StepFault fault{{"clip", "every gradient", "backward", scene.step + 1}};
  double all = 0;
  for (const auto& [rank, squares] : local) all += squares;
  // If the reference was clipped, its factor times its norm is the limit.
  const auto clips_by = [&](auto squares_on) {
    return own_factor < 1 &&
           std::ranges::all_of(
               factors,
               [&](const auto& entry) {
                 const double factor = own_factor * std::sqrt(whole / squares_on(entry.first));
                 return std::abs((std::min(factor, 1.0) / entry.second) - 1) < kClipEpsilon;
               });
  };
  Strings texts;
  for (const auto& [rank, factor] : factors) {
    if (std::abs((factor / own_factor) - 1) > kTwinLimit) fault.place.ranks.push_back(rank);
    fault.place.difference =
        std::max(fault.place.difference.value_or(0), std::abs((factor / own_factor) - 1));
    texts.push_back(fmt::format("{:.6g}", factor));
  }
  fault.place.observation = fmt::format(
      "The gradients agree until they are scaled: the reference's by {:.6g}, and the "
      "ranks' by {}.",
      own_factor, listed(texts, 4));
  if (clips_by([&](Index /*rank*/) { return whole; })) return fault;
  if (clips_by([&](Index rank) { return local[rank]; })) {
    fault.cause = clips_by_own_norm();
  } else if (clips_by([&](Index /*rank*/) { return all; })) {
    fault.cause = {Cause::double_count, "the norm counts every rank's copy of a shared gradient"};
  }
  return fault;
}

// Clipping leaves whatever it measured with the same norm: the limit.
std::optional<StepFault> local_clip_fault(const Scene& scene, double noise) {
  std::array<double, 2> wholes{};
  std::map<Index, double> local;
  for (const auto& parameter : scene.parameters) {
    const auto pair = scene.wholes(parameter, EndPiece::Kind::gradient, scene.step, false);
    for (const std::size_t side : {0U, 1U}) wholes[side] += pair[side].sums.totals.squares;
    for (const auto& each : pair[1].held) local[each.piece->rank] += each.sums.totals.squares;
  }
  const auto has_the_limit = [&](double squares) {
    return std::abs(std::sqrt(squares / wholes[0]) - 1) <= std::max(noise, kClipEpsilon);
  };
  if (has_the_limit(wholes[1]) || local.size() < 2 ||
      !std::ranges::all_of(local, [&](const auto& entry) { return has_the_limit(entry.second); }))
    return std::nullopt;
  StepFault fault{{"clip", "every gradient", "backward", scene.step + 1}, clips_by_own_norm()};
  for (const auto& entry : local) fault.place.ranks.push_back(entry.first);
  fault.place.difference = std::abs(std::sqrt(wholes[1] / wholes[0]) - 1);
  return fault;
}

}  // namespace shardiff
