#include <algorithm>

#include "../context.hpp"
#include "../locate/locate.hpp"
#include "compare.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kPointsInPass = 200;
constexpr std::size_t kRowsForPoint = 8;
constexpr Index kNeighbours = 3;

// What missing rows and wrong factors add. `usual` is the factor that the ranks' loss has.
double gross_difference(const MatchStatuses& statuses, Index value, double usual) {
  const Match& match = statuses.matcher().match_of(value);
  const auto rows = statuses.missing_rows(value);
  double squares =
      static_cast<double>(rows.size()) *
      square(rows.empty()
                 ? 0
                 : size_of_fault(statuses.matcher(), value, rows, kRowsForPoint).value_or(1));
  for (std::size_t row = 0; row < match.factors.size() && !match.has_factor(usual); ++row)
    squares += match.holders[row] < 0 ? 0 : square((match.factors[row] / usual) - 1);
  return std::sqrt(squares / static_cast<double>(match.factors.size()));
}

}  // namespace

std::vector<DepthPoint> depth_profile(const MatchStatuses& statuses, Index step,
                                      const std::string& named) {
  const Matcher& matcher = statuses.matcher();
  using enum StepValue::Role;
  const StepGraph& graph = matcher.reference;
  const bool has_twins = graph.has_twins && matcher.candidate.has_twins;
  const bool has_real = graph.has_errors && matcher.candidate.has_errors;
  std::vector<DepthPoint> points;
  for (const bool backward : {false, true}) {
    std::vector<Index> values;
    std::set<Index> chosen;
    Index since_named = kNeighbours;
    for (Index value = 0; value < std::ssize(graph.values); ++value) {
      const StepValue& own = graph.values[value];
      if (own.step != step || own.rank != 0 || own.is_backward() != backward) continue;
      const bool is_named = tensor_name(graph, own) == named;
      if ((!is_named && own.role != output && own.role != grad_input) ||
          statuses.of(value) == MatchStatus::unknown || statuses.of(value) == MatchStatus::absent)
        continue;
      if (is_named && chosen.empty()) {
        chosen.insert(values.end() - std::min(kNeighbours, std::ssize(values)), values.end());
        since_named = 0;
      }
      if (since_named++ < kNeighbours) chosen.insert(value);
      values.push_back(value);
    }
    if (values.empty()) continue;
    const double usual = backward ? matcher.match_of(values.front()).greatest_factor : 1;
    for (const Index value : spread_over(values, kPointsInPass)) chosen.insert(value);
    for (const Index value : chosen) {
      const Match& match = matcher.match_of(value);
      const double gross = gross_difference(statuses, value, usual);
      DepthPoint& point =
          points.emplace_back(DepthPoint{tensor_name(graph, graph.values[value]),
                                         backward ? StepPass::backward : StepPass::forward});
      if (has_twins) point.twins = std::hypot(match.difference, gross);
      if (has_real) point.real = std::hypot(match.real_difference, gross);
    }
  }
  return points;
}

}  // namespace shardiff
