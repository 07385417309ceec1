// A gradient norm that counts some gradients too often, or leaves other ranks' out.
#include "miscounted_gradients.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "shardiff/judge/thresholds.hpp"
#include "shardiff/ops/clip/formula.hpp"

namespace shardiff {
namespace {

using GradientCounts = std::map<std::string, double>;

// How many whole copies of a gradient the ranks hold between them.
double copies_held(const Joined& gradient) {
  if (gradient.is(Placement::Kind::partial)) return 1;
  const auto starts_copy = [](const Chunk& held) {
    return element_count(held.sizes) > 0 &&
           std::ranges::all_of(held.offsets, [](Index offset) { return offset == 0; });
  };
  return static_cast<double>(
      std::max<Index>(1, std::ranges::count_if(gradient.chunks, starts_copy)));
}

Finding counted_too_often(const GradientCounts& counts) {
  Strings names;
  double most = 0;
  for (const auto& [name, count] : counts) {
    names.push_back(name);
    most = std::max(most, count);
  }

  if (most == 0)
    return {Cause::missing_reduction,
            fmt::format("the norm leaves out {}", listed(names, 3)),
            {},
            "Count each of those gradients in the norm, on exactly one of the ranks that hold it."};
  return {
      Cause::double_count,
      fmt::format("the norm counts {} once for every copy that the ranks hold (up to {:g} times)",
                  listed(names, 3), most),
      {{"times", most}}};
}

std::vector<GradientCounts> count_candidates(const Suspect& suspect) {
  GradientCounts every_copy;
  GradientCounts replicas;
  GradientCounts none;
  std::vector<GradientCounts> singles;
  for (const auto& [name, tensor] : suspect.problem.operands) {
    // Ranks that saved no grad.NAME still show how they hold it, in clipped.NAME.
    const auto clipped = suspect.side.tensors.find("clipped" + name.substr(name.find('.')));
    const Joined& gradient =
        clipped != suspect.side.tensors.end() ? clipped->second : suspect.side.tensors.at(name);
    if (const double copies = copies_held(gradient); copies > 1) {
      every_copy[name] = copies;
      singles.push_back({{name, copies}});
      if (!gradient.is(Placement::Kind::replicate)) continue;
      replicas[name] = copies;
      none[name] = 0;
    }
  }
  std::vector<GradientCounts> candidates{every_copy, replicas, none};
  if (std::ssize(singles) <= kMostCandidates || suspect.strict.result == DType::fp32)
    candidates.insert(candidates.end(), singles.begin(), singles.end());
  std::erase(candidates, GradientCounts{});
  return candidates;
}

// Each rank against the norm of what its group of consecutive ranks holds.
Parts local_norm_parts(const Suspect& suspect, const MeshAxis& group, bool replicas_once,
                       const Assumptions& assumptions) {
  Parts parts;
  for (const auto& piece : suspect.held.chunks) {
    TensorMap own;
    GradientCounts uncounted;
    for (const auto& [name, tensor] : suspect.problem.operands) {
      const Joined& gradient = suspect.side.tensors.at(name);
      const bool replica = gradient.is(Placement::Kind::replicate);
      for (const auto& other : gradient.chunks) {
        if (group.leader(other.rank) != group.leader(piece.rank) || (replica && own.contains(name)))
          continue;
        own[replica || other.rank == piece.rank ? name
                                                : fmt::format("{} of rank {}", name, other.rank)] =
            other.tensor;
        if (replica && replicas_once && other.rank != gradient.chunks.front().rank)
          uncounted[name] = 0;
      }
    }
    if (!suspect.role.follows.empty() && !own.contains(suspect.role.needs.front())) return {};
    const Problem local = suspect.problem.with(own).with(&ClipFormula::counts, uncounted);
    auto part = suspect.own_part(piece, local.reference(suspect.role.name, assumptions));
    if (!part) return {};
    parts.push_back(std::move(*part));
  }
  return parts;
}

}  // namespace

std::optional<Diagnosis> miscounted_gradients(const Suspect& suspect) {
  const Index ranks = suspect.side.rank_count;
  if (ranks == 1) return std::nullopt;
  // A single number fits many things, so the closest candidate wins, and the sharpest test first.
  for (const DType compute : {suspect.strict.compute, suspect.side.compute_dtype()}) {
    Arithmetic arithmetic = suspect.strict;
    arithmetic.compute = compute;
    // An error that rounding in the gradients' dtype would explain needs a sharper fit than that.
    if (compute != suspect.strict.compute &&
        suspect.fits(suspect.whole(suspect.reference), arithmetic))
      break;
    Assumptions assumptions = suspect.assumed;
    assumptions.measured = true;
    std::optional<Diagnosis> best;
    const auto offer = [&](const Parts& parts, Finding finding) {
      auto found = explained(suspect.fits(parts, arithmetic), std::move(finding));
      if (found && (!best || found->score.rms < best->score.rms - kCloserBySigmas))
        best = std::move(found);
    };
    // One copy serves all: one for each gradient would cost the square of their number.
    Problem miscounted = suspect.problem;
    ClipFormula form = miscounted.formula_as<ClipFormula>();
    for (const auto& counts : count_candidates(suspect)) {
      form.counts = counts;
      miscounted.formula = shared_formula(form);
      offer(suspect.whole(miscounted.reference(suspect.role.name, suspect.assumed)),
            counted_too_often(counts));
    }
    for (const MeshAxis& group : possible_groups(ranks)) {
      for (const bool once : {false, true}) {
        if (group.size == ranks) continue;
        offer(
            local_norm_parts(suspect, group, once, assumptions),
            {Cause::missing_reduction,
             group.size == 1
                 ? fmt::format("each of the {} ranks takes the norm of its own gradients alone",
                               ranks)
                 : fmt::format("the norm is summed within groups of {} ranks, but not across them",
                               group.size)});
      }
    }
    if (best || compute == suspect.side.compute_dtype()) return best;
  }
  return std::nullopt;
}

}  // namespace shardiff
