// Code that couples the samples of a batch, and that each rank runs on its own samples alone.
#include "../align/batches.hpp"
#include "../align/operators.hpp"
#include "hypotheses.hpp"

namespace shardiff {
namespace {

using What = why::LocalStatistics::What;

Index count_of(const StepNode& node) { return node.sums ? element_count(node.sums->shape) : 0; }

Index largest_input(const StepGraph& graph, Index node) {
  Index largest = 0;
  for (const Index input : operators_before(graph, node))
    largest = std::max(largest, count_of(graph.nodes[input]));
  return largest;
}

// The forward operators from which the wrong tensor comes with no collective on the way, in order.
// Each has whether it feeds more than single numbers in that pass, as a loss's last mean does not.
std::map<Index, bool> unshared_ancestors(const StepGraph& graph, const std::vector<Index>& nodes) {
  std::map<Index, bool> pending;
  for (const Index node : nodes) {
    if (graph.nodes[node].rank == graph.nodes[nodes.front()].rank) pending[node] = false;
  }
  std::map<Index, bool> found;
  while (!pending.empty()) {
    const auto [number, feeds_tensor] = *pending.rbegin();
    pending.erase(number);
    const StepNode& node = graph.nodes[number];
    const bool is_forward = node.phase == StepNode::Phase::forward;
    // The backward pass of synchronised statistics reads the local ones too.
    if (node.kind == StepNode::Kind::collective && is_forward) continue;
    const bool is_used = is_forward && (feeds_tensor || count_of(node) > 1);
    if (is_forward && node.kind == StepNode::Kind::result && node.sums) found[number] = is_used;
    for (const Index input : node.inputs) {
      if (graph.nodes[input].rank == node.rank) pending[input] |= is_used;
    }
  }
  return found;
}

bool is_statistic(const std::string& name) {
  static const std::set<std::string> kNames{
      "sum",      "mean",  "var",   "std", "var_mean",  "std_mean",
      "amax",     "amin",  "max",   "min", "logsumexp", "linalg_vector_norm",
      "bincount", "histc", "median"};
  return name.starts_with("aten::") && kNames.contains(name.substr(name.rfind(':') + 1));
}

std::optional<What> statistic_in(const StepGraph& graph, Index node, const StepGraph& reference,
                                 Index other) {
  const OperatorSums& own = graph.nodes[node].sums.value_or(OperatorSums{});
  const OperatorSums& whole = reference.nodes[other].sums.value_or(OperatorSums{});
  if (graph.operators[graph.nodes[node].name] != reference.operators[reference.nodes[other].name])
    return std::nullopt;
  if (own.shape == whole.shape) {
    const bool differs = std::abs(own.squares - whole.squares) > kLargestTwinNoise * whole.squares;
    const Index terms = largest_input(graph, node);
    const bool has_fewer_terms =
        terms < largest_input(reference, other) && terms != count_of(graph.nodes[node]);
    return differs && has_fewer_terms && is_statistic(graph.operators[graph.nodes[node].name])
               ? std::optional(What::sum)
               : std::nullopt;
  }
  const bool has_fewer_pairs = own.shape.size() == 2 && whole.shape.size() == 2 &&
                               own.shape[0] < whole.shape[0] &&
                               own.shape[0] * whole.shape[1] == own.shape[1] * whole.shape[0];
  return has_fewer_pairs ? std::optional(What::pairs) : std::nullopt;
}

std::optional<StepCause> local_statistic(const DiagnosisContext& context, Culprit& culprit,
                                         What wanted) {
  const StepGraph& graph = context.matcher.candidate;
  const StepGraph& reference = context.matcher.reference;
  if (culprit.nodes.empty() || culprit.fault.side != kCandidate) return std::nullopt;
  const auto users = graph.users();
  const OperatorMatcher operators(reference, graph, context.step, kTwinLimit, {});
  for (const auto& [node, is_used] : unshared_ancestors(graph, culprit.nodes)) {
    // A loop over experts has products of many shapes on one line, and some are in proportion.
    if (!is_used || (wanted == What::pairs && operators.agreement_of(node) != Agreement::none))
      continue;
    for (const Index other : operators.on_same_line(node)) {
      if (statistic_in(graph, node, reference, other) != wanted ||
          (wanted == What::sum && next_collective(graph, users, node, 1, 2)))
        continue;
      culprit.wrong_operator = {node, FaultSource::Kind::differs, other};
      return StepCause{Cause::local_statistics, Basis::allowed, why::LocalStatistics{wanted}};
    }
  }
  return std::nullopt;
}

// Each added up over the ranks and the micro-batches. None unless all have equally many.
std::vector<LossTerm> terms_of_loss(const StepGraph& graph, Index step) {
  std::vector<LossTerm> totals;
  for (const StepLoss& loss : graph.losses) {
    if (loss.step != step || loss.inputs.size() != 1) continue;
    const auto terms = terms_of_number(graph, loss.inputs.front());
    if (!totals.empty() && totals.size() != terms.size()) return {};
    for (std::size_t i = 0; i < totals.size(); ++i) totals[i].value += terms[i].value;
    if (totals.empty()) totals = terms;
  }
  return totals;
}

}  // namespace

std::optional<StepCause> batch_norm_cause(const DiagnosisContext& context, Culprit& culprit) {
  const Matcher& matcher = context.matcher;
  if (!culprit.value) return std::nullopt;
  const StepValue& own = matcher.reference.values[*culprit.value];
  const auto is_training = [](const ModuleCall& call) {
    return call.settings.contains("training") && call.settings.at("training") != 0;
  };
  const StepGraph& graph = matcher.candidate;
  const auto is_synchronised = [&](Index call) {
    return std::ranges::any_of(graph.collectives, [&](const StepCollective& each) {
      return graph.nodes[each.node].call == call;
    });
  };
  const auto& others = matcher.counterparts(*culprit.value);
  const bool fits =
      own.role == StepValue::Role::output && is_training(matcher.reference.calls[own.call]) &&
      !others.empty() && std::ranges::all_of(others, [&](Index other) {
        const StepValue& theirs = matcher.candidate.values[other];
        return is_training(graph.calls[theirs.call]) && !is_synchronised(theirs.call) &&
               theirs.shape.size() > 1 && theirs.shape.size() == own.shape.size() &&
               theirs.shape[1] == own.shape[1] &&
               (element_count(theirs.shape) < element_count(own.shape) ||
                !had_same_input(matcher.reference, own.call, matcher.candidate, theirs.call));
      });
  if (!fits) return std::nullopt;
  if (const auto makers = operators_before(graph, graph.values[others.front()].node);
      !makers.empty())
    culprit.wrong_operator = {makers.front(), FaultSource::Kind::last};
  return StepCause{Cause::local_statistics, Basis::allowed, why::LocalStatistics{What::batch_norm}};
}

std::optional<StepCause> local_pairs_cause(const DiagnosisContext& context, Culprit& culprit) {
  return local_statistic(context, culprit, What::pairs);
}

std::optional<StepCause> local_sum_cause(const DiagnosisContext& context, Culprit& culprit) {
  return local_statistic(context, culprit, What::sum);
}

// A term that is computed from local statistics is a little off in any case.
std::optional<StepCause> loss_term_cause(const DiagnosisContext& context, Culprit& culprit) {
  const auto own = terms_of_loss(context.matcher.reference, context.step);
  const auto theirs = terms_of_loss(context.matcher.candidate, context.step);
  if (own.size() < 2 || own.size() != theirs.size()) return std::nullopt;
  const auto largest =
      std::ranges::max_element(own, {}, [](const LossTerm& term) { return std::abs(term.value); });
  const double usual = theirs[largest - own.begin()].value / largest->value;
  for (std::size_t i = 0; i < own.size(); ++i) {
    const double factor = theirs[i].value / own[i].value / usual;
    if (!(factor > 0) || !std::isfinite(factor) || std::abs(std::log(factor)) < kOtherTermWeight)
      continue;
    culprit.wrong_operator = {theirs[i].node, FaultSource::Kind::last, own[i].node};
    culprit.fault.place = {Place::Kind::loss};
    return StepCause{Cause::wrong_scale, Basis::allowed,
                     why::Scaled{why::Scaled::What::term, factor}};
  }
  return std::nullopt;
}

}  // namespace shardiff
