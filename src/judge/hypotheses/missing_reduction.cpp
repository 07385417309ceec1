// Faults in which a rank's result rests on too little, or too much, of the other ranks' work.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>

#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/suspect.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

Assumptions for_one_rank(Assumptions assumptions) {
  assumptions.rank_ends.clear();
  return assumptions;
}

struct RankWeight {
  const Share* share;
  double weight;  // of the rank's partial sum in the result
  double error;   // the weight's standard error
  double misfit;  // the squares that are left
};

Finding rank_weight_finding(const RankWeight& fit, double weight) {
  const Index rank = fit.share->rank;
  Finding finding{Cause::wrong_scale,
                  fmt::format("the partial sum of rank {} is ", rank),
                  {{"rank", static_cast<double>(rank)}, {"slope", fit.weight - 1}}};
  if (weight == 0 || weight == 2) {
    finding.cause = weight == 0 ? Cause::missing_reduction : Cause::double_count;
    finding.evidence += weight == 0 ? "left out" : "added twice";
  } else {
    finding.evidence += "multiplied by " + factor_text(weight);
    finding.fit["factor"] = weight;
  }
  return finding;
}

}  // namespace

Parts group_parts(const Suspect& suspect, const Problem& whole, const MeshAxis& group,
                  const Assumptions& assumptions) {
  Parts parts;
  const auto& shares = suspect.split.shares;
  for (const auto& piece : suspect.held.chunks) {
    const auto share = std::ranges::find(shares, piece.rank, &Share::rank);
    if (share == shares.end()) return {};
    const auto first = shares.begin() + group.leader(share - shares.begin());
    const Range range{first->range.begin,
                      (first + group.size - 1)->range.end() - first->range.begin};
    if (range.size <= 0) continue;
    const Problem local = suspect.side.local_problem(
        whole, suspect.split, range, group.size == 1 ? std::optional(piece.rank) : std::nullopt);
    const Reference reference = local.reference(suspect.role.name, for_one_rank(assumptions));
    auto part = suspect.own_part(piece, reference);
    // A result that was gathered afterwards.
    const auto dim = suspect.side.dimension_of(suspect.role, suspect.split);
    if (!part && dim) part = Part{slice(suspect.held.tensor(), *dim, range), reference};
    if (!part) return {};
    parts.push_back(std::move(*part));
  }
  return parts;
}

std::optional<Diagnosis> missing_reduction(const Suspect& suspect) {
  return summed_within_groups(suspect, [&](const MeshAxis&) {
    return suspect.addend() ? std::optional(suspect.with_addend({})) : std::nullopt;
  });
}

std::optional<Diagnosis> summed_within_groups(
    const Suspect& suspect,
    const std::function<std::optional<Problem>(const MeshAxis& group)>& other_form) {
  if (suspect.held.is(Placement::Kind::partial)) return std::nullopt;
  const Index ranks = std::ssize(suspect.split.shares);
  for (const MeshAxis& group : possible_groups(ranks)) {
    if (!suspect.split.summed || group.size == ranks) break;
    std::vector<Problem> forms{suspect.problem};
    if (auto form = other_form(group)) forms.push_back(std::move(*form));
    for (const auto& form : forms) {
      const auto score = suspect.fits_leniently([&](const Assumptions& assumptions) {
        return group_parts(suspect, form, group, assumptions);
      });
      if (!score) continue;
      return explained(
          score,
          {Cause::missing_reduction,
           group.size == 1
               ? fmt::format("each of the {} ranks holds only its own partial sum", ranks)
               : fmt::format("it is summed within groups of {} ranks, but not across the {} groups",
                             group.size, ranks / group.size),
           {{"ranks_summed", static_cast<double>(group.size)}}});
    }
  }
  return std::nullopt;
}

// Fits the error with each rank's partial sum, beside a factor on the whole. A weight that is
// clearly not 1 names a rank, even where the noise of a long 16-bit ring hides it.
std::optional<Diagnosis> one_rank_miscounted(const Suspect& suspect) {
  const Region region = suspect.reference.corner(16384);
  const Index n = region.size();
  if (!suspect.split.summed || !suspect.held.replicas_agree() || n < kFewestToSearch)
    return std::nullopt;
  const Terms terms = suspect.reference.tile(region);
  // Real activations differ by orders of magnitude, so each element counts by its own size.
  const auto normalised = [&](std::vector<double> values) {
    for (Index i = 0; i < n; ++i) {
      const double size = terms.sum_size(i);
      values[i] = size > 0 ? values[i] / size : 0;
    }
    return values;
  };
  const auto value = normalised(terms.value);
  const auto beside_value = [&](std::vector<double> values) {
    values = normalised(std::move(values));
    const double along = dot(values.data(), value.data(), n) / dot(value.data(), value.data(), n);
    for (Index i = 0; i < n; ++i) values[i] -= along * value[i];
    return values;
  };
  const auto error = beside_value(suspect.values_in(region));
  const double misfit = dot(error.data(), error.data(), n);
  const Problem bare = suspect.with_addend({});
  const auto own_reference = [&](const Share& share) {
    return suspect.side.local_problem(bare, suspect.split, share.range, share.rank)
        .reference(suspect.role.name, for_one_rank(suspect.assumed));
  };
  std::vector<RankWeight> fits;
  for (const auto& share : suspect.split.shares) {
    if (share.range.size == 0) continue;
    const auto partial = beside_value(own_reference(share).tile(region).value);
    const double power = dot(partial.data(), partial.data(), n);
    const double slope = dot(partial.data(), error.data(), n) / power;
    const double left = std::max(0.0, misfit - (square(slope) * power));
    const double elements = std::min(static_cast<double>(n), suspect.failed.independent);
    const RankWeight fit{&share, 1 + slope, std::sqrt(left / elements / power), left};
    if (std::abs(slope) > kWeightErrors * fit.error) fits.push_back(fit);
  }
  // With two ranks, either one's weight and a factor fit equally, so the two best are tested.
  std::ranges::sort(fits, {}, &RankWeight::misfit);
  for (const auto& fit : fits | std::views::take(2)) {
    const bool miscounted = std::abs(std::abs(fit.weight - 1) - 1) < count_distance(fit.error);
    // A weight that is no count must account for most of the error, and a pass stays one.
    if (!miscounted && (fit.misfit > misfit / 2 || suspect.failed.passes())) continue;
    const double weight = miscounted ? std::round(fit.weight) : fit.weight;
    const Reference own = own_reference(*fit.share);
    const auto score = suspect.fits_leniently([&](const Assumptions& assumptions) {
      return suspect.whole(
          shifted(suspect.problem.reference(suspect.role.name, assumptions), own, weight - 1));
    });
    if (score) return explained(score, rank_weight_finding(fit, weight));
  }
  return std::nullopt;
}

}  // namespace shardiff
