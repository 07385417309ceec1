// Tells a clip's fault from the factors that it applied, and the norms that it could have seen.
#include <cmath>

#include "../compare/compare.hpp"
#include "../compare/proofs.hpp"
#include "hypotheses.hpp"

namespace shardiff {
namespace {

struct ClippedNorms {
  double whole = 0;  // the squares of the reference's gradients
  double factor = 1;
  std::map<Index, double> local;  // those of each rank's
  std::map<Index, double> factors;
};

ClippedNorms norms_of(const DiagnosisContext& context) {
  ClippedNorms norms;
  for (const auto& parameter : context.parameters) {
    const auto pair = context.gradients(parameter);
    if (pair[0].held.empty()) continue;
    norms.whole += pair[0].sums.totals.squares;
    norms.factor = std::min(norms.factor, pair[0].first().clip);
    for (const auto& each : pair[1].held) {
      norms.local[each.piece->rank] += each.sums.totals.squares;
      if (!each.piece->absent) norms.factors[each.piece->rank] = each.piece->clip;
    }
  }
  return norms;
}

StepFault fault_in_clip(Index step) {
  return {{Place::Kind::clip}, "every gradient", StepPass::backward, step + 1};
}

// Clipping leaves whatever it measured with the same norm: the limit.
std::optional<StepFault> local_clip_fault(const DiagnosisContext& context, double noise) {
  std::array<double, 2> wholes{};
  std::map<Index, double> local;
  for (const auto& parameter : context.parameters) {
    const auto pair = context.wholes(parameter, ShardSummary::Kind::gradient, context.step, false);
    for (const std::size_t side : {0U, 1U}) wholes[side] += pair[side].sums.totals.squares;
    for (const auto& each : pair[1].held) local[each.piece->rank] += each.sums.totals.squares;
  }
  const auto has_the_limit = [&](double squares) {
    return std::abs(std::sqrt(squares / wholes[0]) - 1) <= std::max(noise, kClipEpsilon);
  };
  if (has_the_limit(wholes[1]) || local.size() < 2 ||
      !std::ranges::all_of(local, [&](const auto& entry) { return has_the_limit(entry.second); }))
    return std::nullopt;
  StepFault fault = fault_in_clip(context.step);
  for (const auto& entry : local) fault.ranks.push_back(entry.first);
  fault.difference = std::abs(std::sqrt(wholes[1] / wholes[0]) - 1);
  return fault;
}

bool is_near(double number, double wanted, double limit) {
  return std::abs(number - wanted) <= limit * std::abs(wanted);
}

// How the ranks came by the factor that they multiplied their gradients by.
class ClipSteps {
 public:
  ClipSteps(const StepGraph& graph, Index step) : graph_(graph) {
    std::vector<Index> pending;
    std::set<Index> seen;
    for (const ShardSummary& piece : graph.ends) {
      if (piece.kind != ShardSummary::Kind::gradient || piece.step != step) continue;
      pending.insert(pending.end(), piece.inputs.begin(), piece.inputs.end());
      seen.insert(piece.unclipped.begin(), piece.unclipped.end());
      if (piece.inputs != piece.unclipped) add_factors(piece);
    }
    while (!pending.empty()) {
      const Index number = pending.back();
      pending.pop_back();
      const StepNode& node = graph.nodes[number];
      if (node.phase < StepNode::Phase::after_backward || !seen.insert(number).second) continue;
      has_collective_ = has_collective_ || node.kind == StepNode::Kind::collective;
      if (node.sums && element_count(node.sums->shape) == 1) numbers_.insert(number);
      if (node.is_operator()) pending.insert(pending.end(), node.inputs.begin(), node.inputs.end());
    }
  }

  [[nodiscard]] bool has_collective() const { return has_collective_; }

  // The rank's first operator that gives these squares, or their root.
  [[nodiscard]] std::optional<Index> norm_on(Index rank, double squares) const {
    const auto found = std::ranges::find_if(numbers_, [&](Index node) {
      return graph_.nodes[node].rank == rank &&
             (is_near(value(node), squares, kLargestTwinNoise) ||
              is_near(value(node), std::sqrt(squares), kLargestTwinNoise));
    });
    return found == numbers_.end() ? std::nullopt : std::optional(*found);
  }

  // The last number but 1 on the way to the rank's factor, such as the limit over the norm. Nothing
  // unless all of its gradients have the same factor.
  [[nodiscard]] std::optional<Index> quotient_on(Index rank) const {
    const auto factors = factors_.find(rank);
    if (factors == factors_.end() || factors->second.size() != 1) return std::nullopt;
    std::optional<Index> last;
    for (const Index node : numbers_) {
      if (graph_.nodes[node].rank == rank && node <= *factors->second.begin() && value(node) != 1)
        last = node;
    }
    return last;
  }

  // What its rank made of that operator's result, with the result and without the factor of 1.
  [[nodiscard]] std::vector<double> numbers_from(Index first) const {
    std::vector<double> found;
    for (const Index node : numbers_) {
      if (node >= first && graph_.nodes[node].rank == graph_.nodes[first].rank && value(node) != 1)
        found.push_back(value(node));
    }
    return found;
  }

  [[nodiscard]] double value(Index node) const {
    return graph_.nodes[node].sums.value_or(OperatorSums{}).sum;
  }

 private:
  void add_factors(const ShardSummary& gradient) {
    for (const Index product : gradient.inputs) {
      for (const Index input : graph_.nodes[product].inputs) {
        const auto& sums = graph_.nodes[input].sums;
        if (sums && element_count(sums->shape) == 1 && sums->sum == 1)
          factors_[gradient.rank].insert(input);
      }
    }
  }

  const StepGraph& graph_;
  std::set<Index> numbers_;                   // the operators with one element
  std::map<Index, std::set<Index>> factors_;  // by rank
  bool has_collective_ = false;
};

// The operator that gives a rank the norm of its own gradients or, after a collective, of all
// copies.
std::optional<Index> wrong_norm(const ClipSteps& reference, const ClipSteps& candidate,
                                const ClippedNorms& norms) {
  const auto whole = reference.norm_on(0, norms.whole);
  if (!whole) return std::nullopt;
  const auto wanted = reference.numbers_from(*whole);
  const auto is_same = [](double a, double b) { return is_near(a, b, kClipEpsilon); };
  double all = 0;
  for (const auto& [rank, squares] : norms.local) all += squares;
  std::optional<Index> first;
  for (const auto& [rank, squares] : norms.local) {
    const auto node = candidate.norm_on(rank, candidate.has_collective() ? all : squares);
    // The ranks may make up for another norm afterwards, or in their limit.
    if (!node ||
        std::ranges::find_first_of(wanted, candidate.numbers_from(*node), is_same) != wanted.end())
      return std::nullopt;
    if (!first) first = node;
  }
  return first;
}

// Whatever kind of norm it is: the reference has one for all gradients, and each rank its own.
std::optional<Index> own_quotient(const ClipSteps& reference, const ClipSteps& candidate,
                                  const ClippedNorms& norms) {
  const auto first = candidate.quotient_on(norms.local.begin()->first);
  if (!first || !reference.quotient_on(0)) return std::nullopt;
  const auto has_other = [&](const auto& entry) {
    const auto own = candidate.quotient_on(entry.first);
    return own && !is_near(candidate.value(*own), candidate.value(*first), kClipEpsilon);
  };
  return std::ranges::any_of(norms.local, has_other) ? first : std::nullopt;
}

// A norm that goes through Python may be for a log alone.
bool has_only_own_norms(const DiagnosisContext& context, const ClippedNorms& norms) {
  const ClipNumbers reference(context.matcher.reference, context.step);
  const ClipNumbers candidate(context.matcher.candidate, context.step);
  const auto has_norm = [](const ClipNumbers& numbers, double squares, double limit) {
    return numbers.has_any({squares, std::sqrt(squares)}, limit);
  };
  return has_norm(reference, norms.whole, kLargestTwinNoise) &&
         !has_norm(candidate, norms.whole, kClipEpsilon) &&
         std::ranges::all_of(norms.local, [&](const auto& entry) {
           return has_norm(candidate, entry.second, kLargestTwinNoise);
         });
}

}  // namespace

std::optional<StepFault> fault_in_idle_clip(const DiagnosisContext& context,
                                            std::vector<remark::Any>& remarks) {
  const StepGraph& graph = context.matcher.candidate;
  const ClippedNorms norms = norms_of(context);
  if (norms.factor < 1 || norms.local.size() < 2 || !(norms.whole > 0)) return std::nullopt;
  const ClipSteps reference(context.matcher.reference, context.step);
  const ClipSteps candidate(graph, context.step);
  const bool is_reduced = candidate.has_collective();
  auto node = wrong_norm(reference, candidate, norms);
  if (!node && !is_reduced) node = own_quotient(reference, candidate, norms);
  if (!node) {
    if (!is_reduced && has_only_own_norms(context, norms))
      remarks.emplace_back(remark::OnlyOwnNorms{});
    return std::nullopt;
  }
  StepFault fault = fault_at_node(
      graph, *node, kCandidate, "every gradient",
      is_reduced ? StepCause{Cause::double_count, Basis::recomputed, why::NormCountsCopies{true}}
                 : StepCause{Cause::missing_reduction, Basis::recomputed,
                             why::ClipsByOwnNorm{.is_under_limit = true}});
  fault.place = {Place::Kind::clip};
  fault.ranks.clear();
  for (const auto& entry : norms.local) fault.ranks.push_back(entry.first);
  return fault;
}

StepFault clip_fault(const DiagnosisContext& context) {
  const ClippedNorms norms = norms_of(context);
  StepFault fault = fault_in_clip(context.step);
  seen::ClipFactors factors{norms.factor, {}};
  for (const auto& [rank, factor] : norms.factors) {
    const double difference = std::abs((factor / norms.factor) - 1);
    if (difference > kTwinLimit) fault.ranks.push_back(rank);
    fault.difference = std::max(fault.difference.value_or(0), difference);
    factors.ranks.push_back(factor);
  }
  fault.observation = std::move(factors);
  return fault;
}

std::optional<StepCause> clip_norm_cause(const DiagnosisContext& context, Culprit& /*culprit*/) {
  const ClippedNorms norms = norms_of(context);
  double all = 0;
  for (const auto& [rank, squares] : norms.local) all += squares;
  // If the reference was clipped, its factor times its norm is the limit.
  const auto clips_by = [&](auto squares_on) {
    return norms.factor < 1 &&
           std::ranges::all_of(
               norms.factors,
               [&](const auto& entry) {
                 const double factor =
                     norms.factor * std::sqrt(norms.whole / squares_on(entry.first));
                 return std::abs((std::min(factor, 1.0) / entry.second) - 1) < kClipEpsilon;
               });
  };
  if (clips_by([&](Index /*rank*/) { return norms.whole; })) return std::nullopt;
  if (clips_by([&](Index rank) { return norms.local.at(rank); }))
    return StepCause{Cause::missing_reduction, Basis::recomputed, why::ClipsByOwnNorm{}};
  if (clips_by([&](Index /*rank*/) { return all; }))
    return StepCause{Cause::double_count, Basis::recomputed, why::NormCountsCopies{}};
  // The ranks have the right norm, so it is their limit that differs.
  const double factor = norms.factors.empty() ? 0 : norms.factors.begin()->second;
  const auto has_it = [&](const auto& entry) {
    return std::abs(entry.second - factor) <= kClipEpsilon * factor;
  };
  if (!std::ranges::all_of(norms.factors, has_it) ||
      !ClipNumbers(context.matcher.candidate, context.step)
           .has_any({std::sqrt(norms.whole)}, kLargestTwinNoise))
    return std::nullopt;
  return StepCause{Cause::wrong_scale, Basis::recomputed,
                   why::Scaled{why::Scaled::What::clipped, factor / norms.factor}};
}

// The ranks clipped by other factors, and yet end with equal gradients. So a reduction came later.
std::optional<StepCause> early_clip_cause(const DiagnosisContext& context, Culprit& culprit) {
  if (culprit.mismatch() == nullptr || !culprit.mismatch()->replicas_differ) return std::nullopt;
  const EndResult& gradient = culprit.end->result;
  const auto pair = context.wholes(context.parameter(gradient.name), ShardSummary::Kind::gradient,
                                   context.step, false);
  std::set<double> factors;
  for (const auto& each : pair[1].held) factors.insert(each.piece->clip);
  if (factors.size() < 2 || equal_classes(pair[1], 2 * gradient.limit * pair[0].size()).size() > 1)
    return std::nullopt;
  culprit.fault = clip_fault(context);
  return StepCause{Cause::missing_reduction, Basis::recomputed, why::ClipsByOwnNorm{true}};
}

std::optional<StepCause> unseen_clip_cause(const DiagnosisContext& context, Culprit& culprit) {
  const bool all_are_wrong = std::ranges::all_of(
      context.ends, [](const EndComparison& end) { return end.is_zero || end.is_wrong(); });
  if (auto own =
          all_are_wrong ? local_clip_fault(context, culprit.end->result.limit) : std::nullopt) {
    culprit.fault = std::move(*own);
    return StepCause{Cause::missing_reduction, Basis::recomputed, why::ClipsByOwnNorm{}};
  }
  // Clipping would have taken a factor on the loss out again.
  StepFault& fault = culprit.fault;
  if (fault.place.kind != Place::Kind::loss || !fault.factor ||
      !was_clipped(context.matcher.reference, context.step) ||
      has_known_clip(context.matcher.candidate, context.step))
    return std::nullopt;
  fault.place = {Place::Kind::clip};
  return StepCause{Cause::wrong_scale, Basis::recomputed,
                   why::Scaled{why::Scaled::What::clipped, *fault.factor}};
}

}  // namespace shardiff
