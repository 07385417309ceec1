// The loss is outside the model, so it is known by the gradient that it hands in.
#include <fmt/format.h>

#include <cmath>
#include <numeric>

#include "../place.hpp"
#include "hypotheses.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kSampledTargets = 8;
constexpr std::size_t kListedShares = 4;
constexpr std::string_view kSameTargets =
    "Give both sides the same targets and the same loss mask. Shift the labels before a sequence "
    "is cut, and ignore padding.";

// The tokens of one rank or micro-batch.
struct LossShare {
  Index tokens = 0;
  double factor = 0;  // on their gradients, against the reference's
  double least = HUGE_VAL;
  double greatest = -HUGE_VAL;
};

// The gradients that enter the model where the first one does: one for each micro-batch.
std::vector<Index> entering_gradients(const Scene& scene) {
  const Steps& steps = scene.matcher.reference;
  std::vector<Index> found;
  for (Index value = 0; value < std::ssize(steps.values); ++value) {
    const StepValue& own = steps.values[value];
    if (own.step != scene.step || own.role != StepValue::Role::grad_output || own.is_scalar() ||
        !scene.matcher.match_of(value).comparable)
      continue;
    if (!found.empty() && (steps.module_of(own) != steps.module_of(steps.values[found.front()]) ||
                           own.slot != steps.values[found.front()].slot))
      continue;
    if (maker_of(scene.matcher, scene.standings, value) == "loss") found.push_back(value);
  }
  return found;
}

std::string share_name(const Scene& scene, Index value, Index holder, Index of_reference) {
  const auto& values = scene.matcher.candidate.values;
  std::set<Index> calls;
  for (const Index other : scene.matcher.counterparts(value)) {
    if (values[other].rank == values[holder].rank) calls.insert(values[other].call);
  }
  const auto number = std::distance(calls.begin(), calls.find(values[holder].call)) + 1;
  const std::string rank = fmt::format("rank {}", values[holder].rank);
  std::string name = calls.size() == 1 ? rank : fmt::format("micro-batch {}", number);
  if (calls.size() > 1 && scene.matcher.candidate.rank_count() > 1) name += " of " + rank;
  return of_reference > 0 ? fmt::format("the reference's micro-batch {} on {}", of_reference, name)
                          : name;
}

Finding weights_finding(const std::vector<std::pair<std::string, LossShare>>& shares,
                        double slack) {
  double tokens = 0;
  double total = 0;
  for (const auto& [name, share] : shares) {
    tokens += static_cast<double>(share.tokens);
    total += share.factor;
  }
  Finding finding{Cause::token_weights, ""};
  Strings parts;
  bool are_means = true;
  for (const auto& [name, share] : shares) {
    const double weight = share.factor / static_cast<double>(share.tokens) * tokens / total;
    are_means = are_means && std::abs((share.factor / shares.front().second.factor) - 1) <= slack;
    parts.push_back(
        fmt::format("{:.4g} for the {} of {}", weight, counted(share.tokens, "token"), name));
    finding.fit["weight of " + name] = weight;
    finding.fit["tokens of " + name] = static_cast<double>(share.tokens);
  }
  finding.evidence = fmt::format(
      "where the reference has 1, the weights are {}{}", listed(parts, kListedShares),
      are_means ? ". So each takes the mean of its own tokens, and those means count alike" : "");
  return finding;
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

}  // namespace

std::optional<StepFault> token_weights_fault(const Scene& scene) {
  const std::vector<Index> gradients = entering_gradients(scene);
  std::map<std::pair<Index, Index>, LossShare>
      shares;  // by the candidate's value and the reference's
  double slack = 0;
  for (const Index value : gradients) {
    const Match& match = scene.matcher.match_of(value);
    const auto rows = scene.matcher.reference.values[value].rows;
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
  std::vector<std::pair<std::string, LossShare>> named;
  std::vector<double> means;
  std::set<Index> ranks;
  for (const auto& [key, share] : shares) {
    const auto [holder, value] = key;
    if (share.greatest - share.least > 2 * slack * std::abs(share.greatest)) return std::nullopt;
    const Index number = std::ranges::find(gradients, value) - gradients.begin() + 1;
    named.emplace_back(share_name(scene, value, holder, parts_of_holder[holder] > 1 ? number : 0),
                       share);
    means.push_back(share.factor / static_cast<double>(share.tokens));
    ranks.insert(scene.matcher.candidate.values[holder].rank);
  }
  if (means.empty()) return std::nullopt;
  const auto [least, greatest] = std::ranges::minmax(means);
  if (greatest - least <= slack * std::abs(greatest)) return std::nullopt;
  StepFault fault{place_of(scene.matcher, scene.standings, gradients.front()),
                  weights_finding(named, slack)};
  fault.place.ranks = {ranks.begin(), ranks.end()};
  fault.place.difference = (greatest - least) / std::abs(greatest);
  return fault;
}

std::optional<Finding> targets_cause(const Scene& scene, Index value) {
  const Matcher& matcher = scene.matcher;
  const StepValue& own = matcher.reference.values[value];
  const Match& match = matcher.match_of(value);
  const auto finding = [](std::string evidence) {
    return Finding{Cause::inputs_differ, std::move(evidence), {}, std::string(kSameTargets)};
  };
  const auto strays = matcher.strays_of(value);
  const bool has_strays =
      std::ranges::any_of(strays, [](const auto& each) { return !each.rows.empty(); });
  if (match.found > 0 && match.missing.empty() && has_strays)
    return finding("the ranks' loss counts tokens that the reference's ignores");
  if (match.found > 0 && !match.missing.empty() && !has_strays)
    return finding(fmt::format("the ranks' loss ignores {} that the reference's counts",
                               counted(std::ssize(match.missing), "token")));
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
  return finding(fmt::format("it is the gradient for other targets, in {}",
                             counted(std::ssize(match.missing), "token")));
}

}  // namespace shardiff
