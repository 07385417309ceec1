#include <algorithm>
#include <cmath>

#include "../align/shards.hpp"
#include "compare.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {

ClipNumbers::ClipNumbers(const StepGraph& graph, Index step) {
  for (const StepNode& node : graph.nodes) {
    if (node.step == step && node.phase >= StepNode::Phase::after_backward && node.sums &&
        element_count(node.sums->shape) == 1 && std::isfinite(node.sums->sum))
      numbers_.insert(node.sums->sum);
  }
}

bool ClipNumbers::has_any(std::initializer_list<double> numbers, double limit) const {
  return std::ranges::any_of(numbers, [&](double number) {
    const auto near = numbers_.lower_bound(number * (1 - limit));
    return near != numbers_.end() && *near <= number * (1 + limit);
  });
}

bool has_known_clip(const StepGraph& graph, Index step) {
  return std::ranges::any_of(
      graph.ends, [&](const ShardSummary& piece) { return piece.step == step && piece.clip != 1; });
}

bool was_clipped(const StepGraph& graph, Index step) {
  if (has_known_clip(graph, step)) return true;
  const auto size_of_gradient = [&](const ShardSummary& piece) {
    const bool is_usable = piece.kind == ShardSummary::Kind::gradient && piece.step == step &&
                           !piece.margins().sums.empty();
    return is_usable ? piece.sums.totals.squares : 0;
  };
  const auto largest = std::ranges::max_element(graph.ends, {}, size_of_gradient);
  if (graph.rank_count() > 1 || largest == graph.ends.end() || !(size_of_gradient(*largest) > 0))
    return false;
  const auto result = largest->margins().sums;
  std::vector<double> total(result.size());
  double count = 0;
  for (const auto& term : graph.terms) {
    if (term.step != step || term.name != graph.ends[largest->start].names.front() ||
        term.margins.sums.size() != total.size())
      continue;
    for (std::size_t i = 0; i < total.size(); ++i) total[i] += term.margins.sums[i];
    ++count;
  }
  const double factor = best_factor(total, result) * largest->factor;
  const double noise = std::max(kClipEpsilon, graph.has_twins ? 0 : unit_of(largest->dtype));
  const auto is_power_of_two = [&](double x) {
    return std::abs(std::remainder(std::log2(x), 1)) <= noise;
  };
  return factor > 0 && factor < 1 && !is_power_of_two(factor) && !is_power_of_two(factor * count) &&
         distance(total, result, factor / largest->factor) <=
             4 * noise * distance(result, result, 0);
}

}  // namespace shardiff
