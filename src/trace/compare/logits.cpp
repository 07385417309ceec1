#include "logits.hpp"

#include <algorithm>
#include <cmath>

#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

// A softmax is often followed by a pick of one token, and then by the logarithm.
bool is_logged(const StepGraph& graph, const NodeLists& users, Index node, int depth = 0) {
  return depth < 3 && std::ranges::any_of(
                          users[node],
                          [&](Index user) {
                            return graph.operators[graph.nodes[user].name] == "aten::log" ||
                                   is_logged(graph, users, user, depth + 1);
                          });
}

class DistributionTest {
 public:
  explicit DistributionTest(const Matcher& matcher) : matcher_(matcher) {}

  // Those of the row with logarithms, or the others.
  [[nodiscard]] std::vector<const Distribution*> of(const LogitsPair& pair, std::size_t side,
                                                    bool logs) {
    const auto& all = pair.values[side]->distributions;
    std::vector<const Distribution*> found;
    for (const Distribution& each :
         std::ranges::equal_range(all, pair.rows[side], {}, &Distribution::row)) {
      if (users_[side].empty()) users_[side] = matcher_.side(side).users();
      if ((each.is_log || is_logged(matcher_.side(side), users_[side], each.node)) == logs)
        found.push_back(&each);
    }
    return found;
  }

 private:
  const Matcher& matcher_;
  std::array<NodeLists, 2> users_;
};

using Distributions = std::array<const Distribution*, 2>;

std::optional<StepCause> sampling_cause(const Distributions& both, Index vocabulary, double noise) {
  why::OtherSampling found;
  for (const std::size_t side : {kReference, kCandidate}) {
    if (both[side]->factor > 0) found.temperatures[side] = 1 / both[side]->factor;
    if (both[side]->kept < vocabulary) found.kept[side] = both[side]->kept;
  }
  const auto& [own, theirs] = found.temperatures;
  if (!own || !theirs || std::abs((*own / *theirs) - 1) <= std::max(noise, kSameSetting))
    found.temperatures = {};
  if (found.kept[0] == found.kept[1]) found.kept = {};
  if (found.temperatures[0]) return StepCause{Cause::wrong_temperature, Basis::recomputed, found};
  if (!found.kept[0] && !found.kept[1]) return std::nullopt;
  found.mass = std::exp(-std::abs(both[0]->top - both[1]->top));
  return StepCause{Cause::truncated_distribution, Basis::recomputed, found};
}

}  // namespace

std::vector<LogitsPair> paired_logits(const Matcher& matcher) {
  Index vocabulary = 0;
  for (const StepValue& value : matcher.reference.values)
    vocabulary = std::max(vocabulary, value.logits.empty() ? 0 : value.width());
  std::vector<LogitsPair> pairs;
  std::set<std::pair<Index, Index>> taken;
  for (Index number = 0; number < std::ssize(matcher.reference.values); ++number) {
    const StepValue& own = matcher.reference.values[number];
    const Match& match = matcher.match_of(number);
    if (own.logits.empty() || own.width() != vocabulary || match.found == 0) continue;
    const Assembly& assembly = *matcher.assemblies_for(number).at(0);
    for (Index row = 0; row < own.sampled_rows() && assembly.order == ColumnOrder::same_columns;
         ++row) {
      const auto hit = match.holders[row] < 0
                           ? std::nullopt
                           : assembly.index.find(key_of(own.rows[row], assembly.order, vocabulary),
                                                 kSameTensor * size_of(own.rows[row]), 1.0);
      if (!hit) continue;
      const auto& block = assembly.block_of(hit->row);
      const StepValue& theirs = matcher.candidate.values[block.values.front()];
      const Index other = hit->row - block.first_row;
      if (other < theirs.sampled_rows() && taken.emplace(block.values.front(), other).second)
        pairs.push_back({{&own, &theirs}, {row, other}, match.limit});
    }
  }
  return pairs;
}

std::optional<StepFault> judge_distributions(const Matcher& matcher,
                                             const std::vector<LogitsPair>& pairs,
                                             StepJudgement& judgement) {
  DistributionTest test(matcher);
  EndResult result{"log-probabilities", ResultKind::output, 1, Verdict::rounding};
  std::optional<StepFault> fault;
  std::optional<StepCause> drawn;
  for (const LogitsPair& pair : pairs) {
    std::array logs{test.of(pair, kReference, true), test.of(pair, kCandidate, true)};
    const std::array plain{test.of(pair, kReference, false), test.of(pair, kCandidate, false)};
    // Two samplers draw from their last softmax. Top-p takes an earlier one.
    if (logs[0].empty() && logs[1].empty() && !plain[0].empty() && !plain[1].empty())
      logs = {{{plain[0].back()}, {plain[1].back()}}};
    // A log-probability is a difference of logits, and has the noise of the largest.
    const double limit =
        kRowGrowth * pair.limit *
        std::max(1.0, std::abs(double{pair.values[0]->logits_of(pair.rows[0]).front().logit}));
    Distributions nearest{};
    double least = HUGE_VAL;
    for (const Distribution* own : logs[kReference]) {
      for (const Distribution* theirs : logs[kCandidate]) {
        if (!(own->distance(*theirs) < least)) continue;
        least = own->distance(*theirs);
        nearest = {own, theirs};
      }
    }
    for (const std::size_t side : {kReference, kCandidate}) {
      if (drawn || plain[side].empty() || logs[1 - side].empty()) continue;
      Distributions both{logs[1 - side].back(), logs[1 - side].back()};
      both[side] = plain[side].back();
      drawn = sampling_cause(both, pair.values[0]->width(), limit);
    }
    if (nearest[0] == nullptr) continue;
    result.limit = std::max(result.limit, limit);
    result.difference = std::max(result.difference, least);
    auto cause = sampling_cause(nearest, pair.values[0]->width(), limit);
    // Under noise, a token at the edge of a top-p may fall either way.
    const bool is_slight =
        cause && cause->cause == Cause::truncated_distribution && pair.limit > kLargestTwinNoise &&
        std::ranges::all_of(
            nearest, [&](const auto* each) { return each->kept < pair.values[0]->width(); }) &&
        std::abs(nearest[0]->kept - nearest[1]->kept) == 1;
    if ((least <= limit && !cause) || is_slight || (fault && (fault->cause || !cause))) continue;
    fault = {.place = {Place::Kind::sampler},
             .tensor = result.name,
             .pass = StepPass::forward,
             .cause = std::move(cause)};
    FaultSource& source = fault->source.emplace(FaultSource{FaultSource::Kind::last});
    for (const std::size_t side : {kReference, kCandidate}) {
      const StepNode& node = matcher.side(side).nodes[nearest[side]->node];
      source.frames[side] = matcher.side(side).frames_of(node.stack);
      source.operator_name = matcher.side(side).operators[node.name];
    }
  }
  if (fault) result.verdict = Verdict::defect;
  if (fault || (result.limit > 0 &&
                std::ranges::count(judgement.results, Verdict::rounding, &EndResult::verdict) > 0))
    judgement.results.push_back(result);
  if (drawn && !fault) judgement.remarks.emplace_back(remark::OtherSampling{*drawn});
  return fault;
}

}  // namespace shardiff
