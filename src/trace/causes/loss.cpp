// The loss is outside the model, so it is known by the gradient that it hands in.
#include <cmath>
#include <numeric>

#include "../locate/locate.hpp"
#include "hypotheses.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kSampledTargets = 8;

// The tokens of one rank or micro-batch.
struct LossShare {
  Index tokens = 0;
  double factor = 0;  // on their gradients, against the reference's
  double least = HUGE_VAL;
  double greatest = -HUGE_VAL;
};

// The gradients that enter the model where the first one does: one for each micro-batch.
std::vector<Index> entering_gradients(const DiagnosisContext& context) {
  const StepGraph& graph = context.matcher.reference;
  std::vector<Index> found;
  for (Index value = 0; value < std::ssize(graph.values); ++value) {
    const StepValue& own = graph.values[value];
    if (own.step != context.step || own.role != StepValue::Role::grad_output || own.is_scalar() ||
        !context.matcher.match_of(value).comparable)
      continue;
    if (!found.empty() && (graph.module_of(own) != graph.module_of(graph.values[found.front()]) ||
                           own.slot != graph.values[found.front()].slot))
      continue;
    if (context.statuses.is_first_gradient(value)) found.push_back(value);
  }
  return found;
}

why::TokenWeights::Share share_of(const DiagnosisContext& context, Index value, Index holder,
                                  Index of_reference) {
  const auto& values = context.matcher.candidate.values;
  std::set<Index> calls;
  for (const Index other : context.matcher.counterparts(value)) {
    if (values[other].rank == values[holder].rank) calls.insert(values[other].call);
  }
  const auto number = std::distance(calls.begin(), calls.find(values[holder].call)) + 1;
  const bool has_rank = calls.size() == 1 || context.matcher.candidate.rank_count() > 1;
  return {has_rank ? std::optional(values[holder].rank) : std::nullopt,
          calls.size() == 1 ? 0 : number, of_reference};
}

using NamedShares = std::vector<std::pair<why::TokenWeights::Share, LossShare>>;

why::TokenWeights weights_of(const NamedShares& shares, double slack) {
  double tokens = 0;
  double total = 0;
  for (const auto& [name, share] : shares) {
    tokens += static_cast<double>(share.tokens);
    total += share.factor;
  }
  why::TokenWeights weights;
  for (auto [entry, share] : shares) {
    entry.tokens = share.tokens;
    entry.weight = share.factor / static_cast<double>(share.tokens) * tokens / total;
    weights.shares.push_back(entry);
    weights.are_means =
        weights.are_means && std::abs((share.factor / shares.front().second.factor) - 1) <= slack;
  }
  return weights;
}

// The gradient of a cross-entropy is softmax minus one-hot, so another target changes two
// columns, by opposite amounts. All other classes of columns keep one factor.
bool is_for_other_target(const RowSums& own, const RowSums& other, double tolerance) {
  std::array<double, kColumnClasses> ratios{};
  for (std::size_t i = 0; i < kColumnClasses; ++i)
    ratios[i] = own.by_column[i] != 0 ? other.by_column[i] / own.by_column[i] : 0;
  std::ranges::sort(ratios);
  const double factor = ratios[kColumnClasses / 2];
  Index changed = 0;
  double total = 0;
  for (std::size_t i = 0; factor > 0 && i < kColumnClasses; ++i) {
    const double change = (other.by_column[i] / factor) - own.by_column[i];
    changed += std::abs(change) > tolerance ? 1 : 0;
    total += change;
  }
  return factor > 0 && changed <= 2 && std::abs(total) <= 2 * tolerance;
}

std::optional<StepFault> token_weights_fault(const DiagnosisContext& context) {
  const std::vector<Index> gradients = entering_gradients(context);
  std::map<std::pair<Index, Index>, LossShare> shares;  // by holder and reference value
  double slack = 0;
  for (const Index value : gradients) {
    const Match& match = context.matcher.match_of(value);
    const auto rows = context.matcher.reference.values[value].rows;
    if (!match.missing.empty()) return std::nullopt;
    slack = std::max(slack, match.factor_slack());
    const double typical = typical_row(rows);
    for (std::size_t row = 0; row < rows.size(); ++row) {
      if (match.holders[row] < 0) continue;
      LossShare& share = shares[{match.holders[row], value}];
      ++share.tokens;
      share.factor += match.factors[row];
      if (size_of(rows[row]) < typical / 2) continue;
      share.least = std::min(share.least, match.factors[row]);
      share.greatest = std::max(share.greatest, match.factors[row]);
    }
  }
  std::map<Index, Index> parts_of_holder;
  for (const auto& entry : shares) ++parts_of_holder[entry.first.first];
  NamedShares named;
  std::vector<double> means;
  std::set<Index> ranks;
  for (const auto& [key, share] : shares) {
    const auto [holder, value] = key;
    if (share.greatest - share.least > 2 * slack * std::abs(share.greatest)) return std::nullopt;
    const Index number = std::ranges::find(gradients, value) - gradients.begin() + 1;
    named.emplace_back(share_of(context, value, holder, parts_of_holder[holder] > 1 ? number : 0),
                       share);
    means.push_back(share.factor / static_cast<double>(share.tokens));
    ranks.insert(context.matcher.candidate.values[holder].rank);
  }
  if (means.empty()) return std::nullopt;
  const auto [least, greatest] = std::ranges::minmax(means);
  if (greatest - least <= slack * std::abs(greatest)) return std::nullopt;
  StepFault fault = place_of(context.statuses, gradients.front());
  fault.cause = {Cause::token_weights, Basis::recomputed, weights_of(named, slack)};
  fault.ranks = {ranks.begin(), ranks.end()};
  fault.difference = (greatest - least) / std::abs(greatest);
  return fault;
}

}  // namespace

std::optional<StepCause> token_weights_cause(const DiagnosisContext& context, Culprit& culprit) {
  StepFault& fault = culprit.fault;
  const auto* uneven =
      fault.observation ? std::get_if<why::UnevenRows>(&*fault.observation) : nullptr;
  // Ranks may scale their losses as they like, if the reduction makes up for it.
  const bool may_be =
      culprit.value ? uneven != nullptr && (fault.place.kind == Place::Kind::loss ||
                                            context.statuses.is_first_gradient(*culprit.value))
                    : most_are_wrong(context.ends);
  if (!may_be) return std::nullopt;
  const auto weights = token_weights_fault(context);
  if (!weights && culprit.value && fault.place.kind == Place::Kind::loss)
    return StepCause{Cause::token_weights, Basis::recomputed, *uneven};
  if (!weights) return std::nullopt;
  if (!culprit.value) fault = *weights;
  fault.ranks = weights->ranks;
  fault.place = {Place::Kind::loss};
  return weights->cause;
}

std::optional<StepCause> targets_cause(const DiagnosisContext& context, Culprit& culprit) {
  using enum why::OtherTargets::What;
  if (!culprit.value || culprit.fault.place.kind != Place::Kind::loss) return std::nullopt;
  const Index value = *culprit.value;
  const Matcher& matcher = context.matcher;
  const StepValue& own = matcher.reference.values[value];
  const Match& match = matcher.match_of(value);
  const auto finding = [&](why::OtherTargets::What what, Basis basis) {
    return StepCause{Cause::inputs_differ, basis,
                     why::OtherTargets{what, std::ssize(match.missing)}};
  };
  const bool has_unmatched = matcher.has_unmatched_rows(value);
  if (match.found > 0 && match.missing.empty() && has_unmatched)
    return finding(counts_more, Basis::recomputed);
  if (match.found > 0 && !match.missing.empty() && !has_unmatched)
    return finding(ignores, Basis::recomputed);
  if (match.missing.empty() || match.limit > kCoarseNoise ||
      own.width() < 2 * Index{kColumnClasses})
    return std::nullopt;
  const auto sample = spread_over(match.missing, kSampledTargets);
  const auto explained = std::ranges::count_if(sample, [&](Index row) {
    const double tolerance = match.limit * size_of(own.rows[row]);
    for (std::size_t i = 0; const Assembly* assembly = matcher.assemblies_for(value).at(i); ++i) {
      if (std::ranges::any_of(assembly->rows, [&](const RowSums& other) {
            return is_for_other_target(own.rows[row], other, tolerance);
          }))
        return true;
    }
    return false;
  });
  // A shift also moves the last token, and the padding, in or out of the loss.
  if (2 * explained < std::ssize(sample)) return std::nullopt;
  return finding(differ, Basis::allowed);
}

}  // namespace shardiff
