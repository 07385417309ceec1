// Faults in which a rank's result rests on too little, or too much, of the other ranks' work.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "shardiff/diagnose/hypotheses.hpp"
#include "shardiff/diagnose/suspect.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

Assumptions for_one_rank(Assumptions assumptions) {
  assumptions.rank_ends.clear();
  return assumptions;
}

// Each rank against the problem of its own team of consecutive ranks.
Parts team_parts(const Suspect& suspect, const Problem& whole, Index team,
                 const Assumptions& assumptions) {
  Parts parts;
  const auto& shares = suspect.split.pieces;
  for (const auto& piece : suspect.held.pieces) {
    const auto share = std::ranges::find(shares, piece.rank, &Piece::rank);
    if (share == shares.end()) return {};
    const auto first = share - ((share - shares.begin()) % team);
    const Range range{first->range.begin, (first + team - 1)->range.end() - first->range.begin};
    if (range.size <= 0) continue;
    const Problem local = suspect.side.local_problem(
        whole, suspect.split, range, team == 1 ? std::optional(piece.rank) : std::nullopt);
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

Problem without_bias(const Problem& problem) {
  TensorMap operands = problem.operands;
  operands.erase("bias");
  return problem.with(operands);
}

}  // namespace

std::optional<Explanation> missing_reduction(const Suspect& suspect) {
  if (suspect.held.layout.kind == Layout::Kind::partial) return std::nullopt;
  const Index ranks = std::ssize(suspect.split.pieces);
  for (Index team = 1; suspect.split.summed && team < ranks; ++team) {
    if (ranks % team != 0) continue;
    std::vector<Problem> forms{suspect.problem};
    if (suspect.role.name == "output" && suspect.problem.operands.contains("bias"))
      forms.push_back(without_bias(suspect.problem));
    if (suspect.problem.formula == &kAverageFormula)
      forms.emplace_back(suspect.problem).averaged_over = team;
    for (const auto& form : forms) {
      const auto score = suspect.fits_leniently([&](const Assumptions& assumptions) {
        return team_parts(suspect, form, team, assumptions);
      });
      if (!score) continue;
      return explained(
          score,
          {Cause::missing_reduction,
           team == 1
               ? fmt::format("each of the {} ranks holds only its own partial sum", ranks)
               : fmt::format("it is summed within groups of {} ranks, but not across the {} groups",
                             team, ranks / team),
           {{"ranks_summed", static_cast<double>(team)}}});
    }
  }
  return std::nullopt;
}

std::optional<Explanation> local_statistics(const Suspect& suspect) {
  if (!is_norm(*suspect.problem.formula) || suspect.split.axis != 'H') return std::nullopt;
  return explained(
      suspect.fits_leniently([&](const Assumptions& assumptions) {
        return team_parts(suspect, suspect.problem, 1, assumptions);
      }),
      {Cause::local_statistics,
       fmt::format("each of the {} ranks normalises by the statistics of its own part of a row",
                   suspect.split.pieces.size())});
}

// Regresses the error on each rank's partial sum, with the reference projected out. A slope of -1
// or +1 names a rank even where the noise of a long 16-bit ring hides its absence.
std::optional<Explanation> one_rank_miscounted(const Suspect& suspect) {
  constexpr Index kElements = 16384;
  const Region region = suspect.reference.corner(kElements);
  const Index n = region.size();
  if (!suspect.split.summed || !suspect.held.replicas_agree() || n < 16) return std::nullopt;
  const auto value = suspect.reference.tile(region).value;
  auto error = read_region(suspect.held.tensor().reshaped(suspect.reference.shape), region);
  const auto project_out_value = [&](std::vector<double>& vector) {
    const double along = dot(vector.data(), value.data(), n) / dot(value.data(), value.data(), n);
    for (Index i = 0; i < n; ++i) vector[i] -= along * value[i];
  };
  project_out_value(error);
  for (const auto& share : suspect.split.pieces) {
    if (share.range.size == 0) continue;
    const Problem local = suspect.side.local_problem(without_bias(suspect.problem), suspect.split,
                                                     share.range, share.rank);
    const Reference own = local.reference(suspect.role.name, for_one_rank(suspect.assumed));
    auto partial = own.tile(region).value;
    project_out_value(partial);
    const double power = dot(partial.data(), partial.data(), n);
    const double slope = dot(partial.data(), error.data(), n) / power;
    const double residual =
        std::max(0.0, dot(error.data(), error.data(), n) - (square(slope) * power));
    const double standard_error = std::sqrt(residual / static_cast<double>(n) / power);
    if (!(std::abs(std::abs(slope) - 1) < 0.3 && standard_error < 0.1)) continue;
    const auto score = suspect.fits_leniently([&](const Assumptions& assumptions) {
      return suspect.whole(shifted(suspect.problem.reference(suspect.role.name, assumptions), own,
                                   std::round(slope)));
    });
    if (!score) continue;
    return explained(score, {slope < 0 ? Cause::missing_reduction : Cause::double_count,
                             fmt::format("the partial sum of rank {} is {}", share.rank,
                                         slope < 0 ? "left out" : "added twice"),
                             {{"rank", static_cast<double>(share.rank)}, {"slope", slope}}});
  }
  return std::nullopt;
}

}  // namespace shardiff
