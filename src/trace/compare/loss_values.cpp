// A loss can be wrong while its gradient is right. A rank may have all of it or a share, and may
// have scaled that as it scales its gradients.
#include <algorithm>
#include <numeric>

#include "compare.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

struct LossPart {
  Index rank = 0;
  double value = 0;
  double weight = 1;  // its gradient
  double error = 0;   // of the real value
  std::vector<Index> nodes{};
  bool had_collective = false;
};
using LossParts = std::vector<LossPart>;

// Of the ranks' own sums: all of them together, those that are no copies, and their mean.
std::vector<double> totals_of(const LossParts& parts, bool is_weighted, double limit) {
  std::map<Index, double> by_rank;
  for (const LossPart& part : parts)
    by_rank[part.rank] += part.value * (is_weighted ? part.weight : 1);
  std::vector<double> distinct;
  double all = 0;
  for (const auto& [rank, total] : by_rank) {
    all += total;
    const auto is_copy = [&, own = total](double other) {
      return std::abs(other - own) <= limit * std::abs(own);
    };
    if (std::ranges::none_of(distinct, is_copy)) distinct.push_back(total);
  }
  return {std::accumulate(distinct.begin(), distinct.end(), 0.0), all,
          all / static_cast<double>(by_rank.size())};
}

// The smallest relative difference that any of the ways to share and scale a loss leaves.
double least_difference(const LossParts& own, const LossParts& theirs,
                        const std::vector<double>& factors, double limit, double size) {
  double least = HUGE_VAL;
  const auto consider = [&](double wanted, double found) {
    least = std::min(least, std::abs(found - wanted) / size);
  };
  const auto total = [&](const LossParts& parts, bool is_weighted) {
    return totals_of(parts, is_weighted, limit);
  };
  const auto calls = [](const LossParts& parts) {
    return static_cast<double>(std::ranges::count(parts, parts.front().rank, &LossPart::rank));
  };
  const std::size_t ways = own.front().rank == own.back().rank ? 1 : 3;
  for (std::size_t way = 0; way < ways; ++way) {
    const double plain = total(own, false)[way];
    const double weighted = total(own, true)[way];
    for (const double found : total(theirs, false)) consider(plain, found);
    consider(plain / calls(own), total(theirs, false).back() / calls(theirs));
    for (const double factor : factors) {
      for (const double found : total(theirs, true))
        consider(plain, weighted == 0 ? HUGE_VAL : found / factor * plain / weighted);
    }
  }
  return least;
}

// One term may be a rank's share, and another, such as a balance loss, the same on several ranks.
// This leaves each rank a share of that one too.
LossParts with_shared_terms(const StepGraph& graph, LossParts parts, double limit) {
  std::vector<std::vector<LossTerm>> terms;
  for (const LossPart& part : parts)
    terms.push_back(part.nodes.size() == 1 ? terms_of_number(graph, part.nodes.front())
                                           : std::vector<LossTerm>{});
  for (std::size_t i = 0; i < parts.size(); ++i) {
    for (std::size_t term = 0; term < terms[i].size(); ++term) {
      const double value = terms[i][term].value;
      std::set<Index> ranks{parts[i].rank};
      for (std::size_t other = 0; other < parts.size(); ++other) {
        if (term < terms[other].size() &&
            std::abs(terms[other][term].value - value) <= limit * std::abs(value))
          ranks.insert(parts[other].rank);
      }
      parts[i].value -= value - (value / static_cast<double>(ranks.size()));
    }
  }
  return parts;
}

// Such as where a second backward pass is on a stand-in for the loss.
bool every_rank_has(const LossParts& theirs, double wanted, double tolerance) {
  std::map<Index, bool> has_it;
  for (const LossPart& part : theirs)
    has_it[part.rank] |= std::abs(part.value - wanted) <= tolerance;
  return std::ranges::all_of(has_it, &std::pair<const Index, bool>::second);
}

// Whether the ranks have made one number of theirs. A count can be the same on all by chance.
bool is_shared(const LossParts& parts) {
  std::set<Index> ranks;
  return parts.size() > 1 && std::ranges::all_of(parts, [&](const LossPart& part) {
           return part.had_collective && part.value == parts.front().value &&
                  ranks.insert(part.rank).second && std::fmod(part.value * 1024, 1) != 0;
         });
}

// How many times larger than the loss the numbers that it adds up may be, all taken as positive.
double cancellation_in(const StepGraph& graph, const LossPart& part) {
  std::vector<Index> inputs = part.nodes;
  while (inputs.size() == 1 &&
         element_count(graph.nodes[inputs.front()].sums.value_or(OperatorSums{}).shape) == 1)
    inputs = operators_before(graph, inputs.front());
  if (inputs.size() != 1) return 1;
  const OperatorSums sums = graph.nodes[inputs.front()].sums.value_or(OperatorSums{});
  const auto count = static_cast<double>(element_count(sums.shape));
  return sums.sum == 0 ? 1 : std::sqrt(count * sums.squares) / std::abs(sums.sum);
}

class LossTest {
 public:
  LossTest(const MatchStatuses& statuses, Index step, double limit)
      : matcher_(statuses.matcher()),
        step_(step),
        limit_(limit),
        factors_(loss_factors(statuses, step)) {}

  Ends run() {
    const StepGraph& graph = matcher_.reference;
    std::set<std::pair<std::string, std::string>> seen;
    bool returns_loss = false;
    for (const StepValue& value : graph.values) {
      if (!is_model_loss(graph, value) || !seen.emplace(graph.module_of(value), value.slot).second)
        continue;
      const std::array parts{parts_in(graph, value), parts_in(matcher_.candidate, value)};
      const bool has_gradient = std::ranges::all_of(parts, [](const LossParts& side) {
        return std::ranges::none_of(side, [](const auto& part) { return part.weight == 0; });
      });
      // A number that has no gradient may be any statistic of a rank's own samples.
      if (has_gradient ? !factors_.empty()
                       : ran_alike(graph, matcher_.candidate) || is_shared(parts[kCandidate]))
        test(tensor_name(graph, value), in_module(graph.module_of(value)), parts);
      returns_loss = returns_loss || has_gradient;
    }
    if (!returns_loss && !factors_.empty())
      test("loss", {Place::Kind::loss},
           {given_to_backward(graph), given_to_backward(matcher_.candidate)});
    return std::move(ends_);
  }

 private:
  [[nodiscard]] bool is_model_loss(const StepGraph& graph, const StepValue& value) const {
    return value.step == step_ && value.role == StepValue::Role::output && value.is_scalar() &&
           graph.calls[value.call].parent < 0 && unit_of(value.dtype) > 0;
  }

  [[nodiscard]] LossParts parts_in(const StepGraph& graph, const StepValue& like) const {
    LossParts parts;
    std::map<Index, std::size_t> by_call;
    for (const StepValue& value : graph.values) {
      if (value.slot != like.slot || graph.module_of(value) != matcher_.reference.module_of(like))
        continue;
      const RowSums& row = value.rows.front();
      if (is_model_loss(graph, value)) {
        by_call[value.call] = parts.size();
        parts.push_back({value.rank,
                         row.by_column.front(),
                         0,
                         std::sqrt(row.totals.error_squares),
                         {value.node},
                         value.from.has_collective});
      } else if (value.role == StepValue::Role::grad_output && by_call.contains(value.call)) {
        parts[by_call[value.call]].weight += row.by_column.front();
      }
    }
    return parts;
  }

  [[nodiscard]] LossParts given_to_backward(const StepGraph& graph) const {
    LossParts parts;
    for (const StepLoss& loss : graph.losses) {
      if (loss.step != step_) continue;
      if (!loss.is_complete) return {};
      parts.push_back({loss.rank, loss.twin, 1, std::abs(loss.real - loss.twin), loss.inputs});
    }
    return parts;
  }

  [[nodiscard]] double gap_by_terms(const std::array<LossParts, 2>& parts, double limit) const {
    const auto total = [&](std::size_t side) {
      double sum = 0;
      for (const LossPart& part : with_shared_terms(matcher_.side(side), parts[side], limit))
        sum += part.value * part.weight;
      return sum;
    };
    const std::array totals{total(kReference), total(kCandidate)};
    double least = HUGE_VAL;
    if (totals[0] == 0) return least;
    for (const double factor : factors_)
      least = std::min(least, std::abs((totals[1] / factor) - totals[0]));
    return least / std::abs(parts[kReference].front().weight);
  }

  void test(const std::string& name, const Place& place, const std::array<LossParts, 2>& parts) {
    const auto& [own, theirs] = parts;
    if (own.empty() || theirs.empty()) return;
    // Its terms may cancel, as those of a policy's loss do.
    double size = 0;
    double terms = 0;
    double error = 0;
    for (const LossPart& part : own) {
      size += std::abs(part.value);
      terms += std::abs(part.value) * cancellation_in(matcher_.reference, part);
      error += part.error;
    }
    const double tolerance = std::max(limit_ * terms, matcher_.twin_error_beside(error, 0));
    if (!(size > tolerance)) return;
    const double limit = tolerance / size;
    double difference = every_rank_has(theirs, own.front().value, tolerance)
                            ? 0
                            : least_difference(own, theirs, factors_, limit, size);
    if (difference > limit) difference = std::min(difference, gap_by_terms(parts, limit) / size);
    const LossPart& first = own.front();
    const bool same_bits =
        difference <= kTwinLimit && std::ranges::all_of(theirs, [&](const LossPart& part) {
          return std::abs(part.error - first.error) <= kStoredErrorNoise * part.error ||
                 std::abs(part.value - first.value) > tolerance;
        });
    EndComparison& comparison = ends_.emplace_back(
        EndComparison{{name, ResultKind::loss, step_ + 1,
                       same_bits ? Verdict::identical : Verdict::rounding, difference, limit}});
    comparison.limit_on_values = limit;
    if (difference <= limit) return;
    StepFault fault{place, name, StepPass::forward, step_ + 1};
    fault.difference = difference;
    fault.observation = seen::RightGradients{};
    comparison.mismatch = {fault};
    comparison.result.verdict = Verdict::defect;
    for (const std::size_t side : {kReference, kCandidate}) {
      for (const LossPart& part : parts[side])
        comparison.nodes[side].insert(comparison.nodes[side].end(), part.nodes.begin(),
                                      part.nodes.end());
    }
  }

  const Matcher& matcher_;
  Index step_;
  double limit_;
  std::vector<double> factors_;
  Ends ends_;
};

}  // namespace

std::vector<double> loss_factors(const MatchStatuses& statuses, Index step) {
  const Matcher& matcher = statuses.matcher();
  std::vector<double> factors;
  for (Index value = 0; value < std::ssize(matcher.reference.values); ++value) {
    const StepValue& own = matcher.reference.values[value];
    const Match& match = matcher.match_of(value);
    if (own.step != step || !own.is_backward() || own.is_scalar() || match.found == 0 ||
        !statuses.is_first_gradient(value))
      continue;
    if (match.is_uneven()) return {};
    factors.push_back(match.greatest_factor);
  }
  // No module may lie between the loss and the parameters.
  if (factors.empty()) return {1, static_cast<double>(matcher.candidate.rank_count())};
  return factors;
}

Ends compare_losses(const MatchStatuses& statuses, Index step, double limit) {
  return LossTest(statuses, step, limit).run();
}

}  // namespace shardiff
