#include "locate.hpp"
#include "shardiff/trace/limits.hpp"
#include "slices.hpp"
#include "wrong_operator.hpp"

namespace shardiff {
namespace {

using Stage = Culprit::Stage;

// The candidate's values in the same slot. Those with rows that are wrong, if any has such rows.
std::vector<Index> wrong_values(const Matcher& matcher, Index value, bool only_unmatched) {
  std::vector<Index> found;
  for (const auto& each : matcher.unmatched_rows_of(value)) {
    if (!each.rows.empty() || !only_unmatched) found.push_back(each.value);
  }
  if (found.empty() && only_unmatched) return wrong_values(matcher, value, false);
  return found.empty() ? matcher.counterparts(value) : found;
}

// The nodes that hold the wrong tensor on one side.
std::vector<Index> wrong_nodes(const DiagnosisContext& context, const Culprit& culprit,
                               std::size_t side) {
  const StepGraph& graph = context.matcher.side(side);
  if (!culprit.value && culprit.end != nullptr && culprit.end->result.kind >= ResultKind::loss)
    return culprit.end->nodes[side];
  const auto value =
      culprit.value || culprit.end == nullptr || culprit.end->result.kind != ResultKind::output
          ? culprit.value
          : culprit.end->sources.front();
  if (value && side == kReference) return {graph.values[*value].node};
  std::vector<Index> nodes;
  if (value) {
    for (const Index each : wrong_values(context.matcher, *value, true))
      nodes.push_back(graph.values[each].node);
    return nodes;
  }
  if (culprit.end == nullptr) return nodes;
  const EndResult& result = culprit.end->result;
  const bool is_update = result.kind == ResultKind::update;
  const auto kind = is_update ? ShardSummary::Kind::update : ShardSummary::Kind::gradient;
  const auto pair = context.wholes(context.parameter(result.name), kind, context.step);
  const auto& ranks = culprit.fault.ranks;
  for (const auto& each : pair[side].held) {
    const ShardSummary& piece = *each.piece;
    if (side == kCandidate && !ranks.empty() && std::ranges::count(ranks, piece.rank) == 0)
      continue;
    const bool is_clips = is_update || culprit.fault.place.kind == Place::Kind::clip;
    const auto& own = is_clips ? piece.inputs : piece.unclipped;
    nodes.insert(nodes.end(), own.begin(), own.end());
  }
  return nodes;
}

// What the ranks' gradients are of the reference's, just before the wrong tensor. After that they
// may be averaged, or not.
std::vector<double> usual_factors(const DiagnosisContext& context, const Culprit& culprit) {
  const Matcher& matcher = context.matcher;
  std::vector<Index> before;
  if (culprit.value) before = context.statuses.gradients_before(*culprit.value);
  for (const Index source : culprit.value ? std::vector<Index>{} : culprit.end->sources) {
    const StepValue& own = matcher.reference.values[source];
    if (own.is_backward() && !own.is_scalar() && matcher.match_of(source).found > 0)
      before.push_back(source);
  }
  std::vector<double> factors;
  if (!before.empty()) factors.push_back(matcher.match_of(before.front()).greatest_factor);
  if (!culprit.value) factors.push_back(1);
  return factors;
}

bool has_interleaved_shards(const DiagnosisContext& context, const std::string& module) {
  return std::ranges::any_of(context.parameters, [&](const SharedParameter& parameter) {
    if (owner_of(parameter.name) != module || parameter.reference.held.size() != 1) return false;
    const Margins whole = parameter.reference.first().margins();
    Index next = 0;
    return std::ranges::any_of(parameter.candidate.held, [&](const WeightedShard& each) {
      const auto map = locate_shard(whole, each.piece->margins());
      return map && std::ranges::any_of(map->indices, [&](Index index) {
               return index >= 0 && index != next++ % whole.shape[map->dim];
             });
    });
  });
}

// The first operator on that node's rank to read it, directly or as a module's value.
std::optional<Index> first_use_of(const StepGraph& graph, const std::vector<Index>& nodes) {
  if (nodes.empty()) return std::nullopt;
  std::set<Index> holders(nodes.begin(), nodes.end());
  const Index rank = graph.nodes[nodes.front()].rank;
  for (Index node = nodes.front() + 1;
       node < std::ssize(graph.nodes) && graph.nodes[node].rank == rank; ++node) {
    const StepNode& each = graph.nodes[node];
    if (std::ranges::none_of(each.inputs, [&](Index input) { return holders.contains(input); }))
      continue;
    if (each.is_operator() && !holders.contains(node)) return node;
    holders.insert(node);
  }
  return std::nullopt;
}

// That of a backward pass has the line of the loss's last operator.
std::optional<Index> first_in_phase(const StepGraph& graph, Index step, StepNode::Phase phase) {
  const auto found = std::ranges::find_if(graph.nodes, [&](const StepNode& node) {
    return node.is_operator() && node.step == step && node.phase == phase;
  });
  return found == graph.nodes.end() ? std::nullopt : std::optional(found - graph.nodes.begin());
}

// The backward pass begins with factors that every rank and micro-batch has, such as one over the
// number of micro-batches. The division by a count of tokens is the first operator that has none.
std::optional<Index> first_own_weight(const StepGraph& graph, Index step) {
  const auto first = first_in_phase(graph, step, StepNode::Phase::backward);
  const auto is_weight = [&](const StepNode& node) {
    return node.is_operator() && node.step == step && node.phase == StepNode::Phase::backward &&
           node.sums;
  };
  for (Index number = first.value_or(0); first && number < std::ssize(graph.nodes); ++number) {
    const StepNode& node = graph.nodes[number];
    if (!is_weight(node)) continue;
    const OperatorSums own = node.sums.value_or(OperatorSums{});
    const auto has_other_value = [&](const StepNode& other) {
      return is_weight(other) && other.name == node.name && other.sums->sum != own.sum &&
             graph.stacks[other.stack] == graph.stacks[node.stack];
    };
    if (element_count(own.shape) > 1 || std::ranges::any_of(graph.nodes, has_other_value))
      return number;
  }
  return first;
}

std::optional<Index> last_writer(const StepGraph& graph, const std::vector<Index>& nodes) {
  for (const Index node : nodes) {
    if (graph.nodes[node].is_operator()) return node;
    if (const auto makers = operators_before(graph, node); !makers.empty())
      return std::ranges::max(makers);
  }
  return std::nullopt;
}

std::optional<WrongOperator> search_operators(const DiagnosisContext& context,
                                              const Culprit& culprit) {
  const Matcher& matcher = context.matcher;
  OperatorQuestion question{
      wrong_nodes(context, culprit, kCandidate), {}, {}, [&](const std::string& module) {
        return has_interleaved_shards(context, module);
      }};
  const bool is_number = culprit.end != nullptr && culprit.end->result.kind == ResultKind::loss;
  question.counts_scalars = (culprit.fault.place.kind == Place::Kind::clip || is_number) &&
                            context.matcher.has_twins() && culprit.end != nullptr &&
                            culprit.end->result.limit <= kLargestTwinNoise;
  question.factor = culprit.fault.factor.value_or(1);
  for (Index value = 0; value < std::ssize(matcher.reference.values); ++value) {
    const StepValue& own = matcher.reference.values[value];
    if (own.step != context.step || (culprit.value && value >= *culprit.value) ||
        context.statuses.of(value) != MatchStatus::agrees)
      continue;
    const Match& match = matcher.match_of(value);
    for (const Index other : matcher.counterparts(value)) {
      if (matcher.candidate.values[other].slot != own.slot) continue;
      question.right.insert(other);
      if (match.missing.empty() && !match.is_uneven()) question.complete.insert(other);
    }
  }
  const double limit =
      culprit.value ? matcher.match_of(*culprit.value).limit : culprit.end->limit_on_values;
  const OperatorMatcher operators(matcher.reference, matcher.candidate, context.step,
                                  std::max(limit, kTwinLimit), usual_factors(context, culprit));
  return find_wrong_operator(matcher.reference, matcher.candidate, operators, question);
}

// A fused loss makes the logits' gradient in its forward pass, where the reference has no equal.
std::optional<Index> fused_loss_with(const DiagnosisContext& context, double factor) {
  const auto is_of_loss = [&](const StepNode& node) {
    return node.step == context.step && node.call < 0 && node.sums && node.sums->squares > 0;
  };
  const StepGraph& graph = context.matcher.candidate;
  for (Index number = 0; number < std::ssize(graph.nodes); ++number) {
    const StepNode& node = graph.nodes[number];
    if (!is_of_loss(node) || !node.is_operator() ||
        graph.operators[node.name].starts_with("aten::") || node.kind == StepNode::Kind::collective)
      continue;
    const auto has_factor = [&](const StepNode& other) {
      return is_of_loss(other) && other.makes_gradient() &&
             std::abs(std::sqrt(node.sums->squares / other.sums->squares) - factor) <
                 (kSameWeight * std::abs(factor - 1)) + kTwinLimit;
    };
    if (std::ranges::any_of(context.matcher.reference.nodes, has_factor)) return number;
  }
  return std::nullopt;
}

// What lacks a reduction, a gradient or a factor has no operator that differs.
std::optional<WrongOperator> operator_for(const DiagnosisContext& context, const Culprit& culprit) {
  const StepGraph& graph = context.matcher.side(culprit.fault.side);
  const auto as = [](std::optional<Index> node, FaultSource::Kind kind) {
    return node ? std::optional(WrongOperator{*node, kind}) : std::nullopt;
  };
  const auto nodes = wrong_nodes(context, culprit, culprit.fault.side);
  if (culprit.inaccuracy && culprit.inaccuracy->cast != nullptr)
    return as(culprit.inaccuracy->cast->node, FaultSource::Kind::last);
  if (culprit.inaccuracy || culprit.fault.side == kReference ||
      (culprit.mismatch() != nullptr && culprit.mismatch()->is_partial_sum))
    return as(last_writer(graph, nodes), FaultSource::Kind::last);
  if (culprit.mismatch() != nullptr && culprit.mismatch()->partial_terms > 0) {
    if (const auto use = first_use_of(graph, nodes)) return as(use, FaultSource::Kind::first_use);
  }
  const auto found = search_operators(context, culprit);
  // A collective that leaves a partial sum has the wrong group, or takes a mean.
  if (found && culprit.partial_sum) {
    for (const Index input : operators_before(graph, found->node)) {
      if (graph.nodes[input].kind == StepNode::Kind::collective)
        return as(input, FaultSource::Kind::last);
    }
  }
  // The loss has a factor that no averaging over the ranks or micro-batches would give it.
  const auto is_whole = [](double factor) {
    return std::abs(factor - std::round(factor)) < kSameWeight * factor;
  };
  if (culprit.fault.place.kind == Place::Kind::loss && !culprit.value &&
      culprit.stage != Stage::result &&
      (!found || graph.nodes[found->node].call >= 0 ||
       !is_whole(usual_factors(context, culprit).front()))) {
    const double factor = culprit.fault.factor.value_or(1);
    if (const auto kernel = factor == 1 ? std::nullopt : fused_loss_with(context, factor))
      return as(kernel, FaultSource::Kind::differs);
    return as(first_in_phase(graph, context.step, StepNode::Phase::backward),
              FaultSource::Kind::loss);
  }
  return found;
}

// The last operator on a gradient in the code that follows each micro-batch's backward pass.
std::optional<Index> last_between_passes(const StepGraph& graph, Index step) {
  std::optional<Index> latest;
  std::optional<Index> found;
  for (Index number = 0; const StepNode& node : graph.nodes) {
    const Index own = number++;
    if (node.rank != 0 || node.step != step || !node.sums) continue;
    if (node.phase == StepNode::Phase::backward) found = latest;
    if (node.phase == StepNode::Phase::after_backward && node.sums->is_float &&
        element_count(node.sums->shape) > 1 && !node.inputs.empty())
      latest = own;
  }
  return found;
}

// Some causes know their code better than the sums do.
std::optional<WrongOperator> operator_for_cause(const DiagnosisContext& context,
                                                const Culprit& culprit) {
  const auto& cause = culprit.fault.cause;
  const auto* terms = cause ? std::get_if<why::WrongTerms>(&cause->evidence) : nullptr;
  if (terms != nullptr && !terms->odd.passes.empty()) {
    if (const auto node = last_between_passes(context.matcher.candidate, context.step))
      return WrongOperator{*node, FaultSource::Kind::last};
  }
  const bool weighs_tokens = cause && cause->cause == Cause::token_weights;
  const bool is_optimizers =
      culprit.stage == Stage::update &&
      (!culprit.wrong_operator ||
       (cause && !std::holds_alternative<why::OtherUpdate>(cause->evidence)));
  if (!weighs_tokens && !is_optimizers) return std::nullopt;
  const StepGraph& graph = context.matcher.candidate;
  const auto node = weighs_tokens ? first_own_weight(graph, context.step)
                                  : first_in_phase(graph, context.step, StepNode::Phase::update);
  if (!node) return std::nullopt;
  return WrongOperator{*node, weighs_tokens ? FaultSource::Kind::loss : FaultSource::Kind::update};
}

// Past copies, which only hand on what was wrong before.
std::optional<Index> maker_of_tensor(const StepGraph& graph, const std::vector<Index>& nodes) {
  constexpr std::array kCopies{"aten::clone", "aten::stack", "aten::cat",         "aten::_to_copy",
                               "aten::copy_", "aten::index", "aten::index_select"};
  auto maker = last_writer(graph, nodes);
  while (maker && std::ranges::count(kCopies, graph.operators[graph.nodes[*maker].name]) > 0) {
    auto inputs = operators_before(graph, *maker);
    std::erase_if(inputs, [&](Index input) {
      return graph.nodes[input].sums && !graph.nodes[input].sums->is_float;
    });
    if (inputs.empty()) break;
    maker = std::ranges::max(inputs);
  }
  return maker;
}

// Two implementations share no line, and their operators' sums differ with their tokens.
void add_both_makers(const DiagnosisContext& context, const Culprit& culprit, FaultSource& source) {
  for (const std::size_t side : {kReference, kCandidate}) {
    const StepGraph& graph = context.matcher.side(side);
    const bool is_found =
        side == kCandidate && (!graph.has_contexts || source.kind > FaultSource::Kind::last);
    const auto maker =
        is_found || (side == kReference && !source.frames[side].empty() && !graph.has_contexts)
            ? std::nullopt
            : maker_of_tensor(graph, wrong_nodes(context, culprit, side));
    if (!maker) continue;
    source.frames[side] = graph.frames_of(graph.nodes[*maker].stack);
    if (side == kCandidate)
      source = {FaultSource::Kind::last, graph.operators[graph.nodes[*maker].name], source.frames};
  }
}

}  // namespace

void locate_operator(const DiagnosisContext& context, Culprit& culprit) {
  const StepGraph& graph = context.matcher.side(culprit.fault.side);
  if (!graph.has_operators() || !context.matcher.reference.has_operators() ||
      culprit.stage == Stage::start || (!culprit.value && culprit.end == nullptr))
    return;
  culprit.nodes = wrong_nodes(context, culprit, kCandidate);
  culprit.wrong_operator = operator_for(context, culprit);
  if (culprit.stage == Stage::result) return;
  if (!culprit.wrong_operator || culprit.partial_sum || culprit.inaccuracy) return;
  // Its operators differ wherever its layout does.
  if (graph.is_other_implementation && culprit.value) return;
  const WrongOperator& found = *culprit.wrong_operator;
  const StepNode& node = graph.nodes[found.node];
  Place& place = culprit.fault.place;
  if (node.call >= 0 && found.kind <= FaultSource::Kind::region) {
    const std::string module = graph.module_of(node);
    if (place.kind == Place::Kind::loss
            ? culprit.value.has_value()
            : place.kind == Place::Kind::module && is_inside(module, place.module))
      place = in_module(module);
  } else if (culprit.stage == Stage::gradient && place.kind == Place::Kind::module &&
             node.phase == StepNode::Phase::after_backward &&
             found.kind != FaultSource::Kind::first_use && most_are_wrong(context.ends)) {
    place = {Place::Kind::gradients};
  }
}

void add_source(const DiagnosisContext& context, Culprit& culprit) {
  StepFault& fault = culprit.fault;
  const StepGraph& graph = context.matcher.side(fault.side);
  const auto& calls = (graph.is_other_implementation ? context.matcher.reference : graph).calls;
  const auto call = std::ranges::find(calls, fault.place.module, &ModuleCall::module);
  if (fault.place.kind == Place::Kind::module && call != calls.end())
    fault.class_name = call->class_name;
  if (const auto own = operator_for_cause(context, culprit)) culprit.wrong_operator = own;
  FaultSource source;
  if (const auto& found = culprit.wrong_operator) {
    const StepNode& node = graph.nodes[found->node];
    const bool is_use = !culprit.used_for.empty() && node.kind != StepNode::Kind::collective;
    source = {is_use ? FaultSource::Kind::first_use : found->kind,
              found->kind < FaultSource::Kind::loss && (node.phase != StepNode::Phase::update ||
                                                        found->kind != FaultSource::Kind::first_use)
                  ? graph.operators[node.name]
                  : ""};
    source.frames[fault.side] = graph.frames_of(node.stack);
    const StepGraph& reference = context.matcher.reference;
    if (found->counterpart)
      source.frames[kReference] = reference.frames_of(reference.nodes[*found->counterpart].stack);
    if (reference.is_other_implementation && culprit.value)
      add_both_makers(context, culprit, source);
  } else if (culprit.value) {
    const auto& others = context.matcher.counterparts(*culprit.value);
    const std::size_t side = others.empty() ? kReference : fault.side;
    const StepGraph& own = context.matcher.side(side);
    const StepValue& value = own.values[side == kReference ? *culprit.value : others.front()];
    source.kind = FaultSource::Kind::call;
    source.frames[side] = own.frames_of(own.calls[value.call].stack);
  }
  if (!source.frames[kReference].empty() || !source.frames[kCandidate].empty())
    fault.source = std::move(source);
}

}  // namespace shardiff
