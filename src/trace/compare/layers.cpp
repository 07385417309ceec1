#include <algorithm>

#include "compare.hpp"
#include "shardiff/capture/capture.hpp"
#include "shardiff/capture/walks.hpp"
#include "shardiff/ops/clip/formula.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

// For each module and side, how far its real values and gradients are from their twins at most.
using RealErrors = std::map<std::string, std::array<double, 2>>;

RealErrors real_errors_of(const Matcher& matcher, const Ends& ends) {
  RealErrors errors;
  const auto note = [&](const std::string& module, double reference, double candidate) {
    auto& most = errors[shown_name(module)];
    most = {std::max(most[0], reference), std::max(most[1], candidate)};
  };
  for (const auto& end : ends) note(owner_of(end.result.name), end.errors[0], end.errors[1]);
  for (Index number = 0; const auto& value : matcher.reference.values) {
    const auto& own = matcher.match_of(number++).errors;
    note(matcher.reference.module_of(value), own[0].relative(), own[1].relative());
  }
  return errors;
}

// Whether the result is about as far from its twin as from its formula.
bool is_confirmed(const TensorJudgement& tensor, const RealErrors& errors) {
  const auto found = errors.find(module_of(tensor.layer));
  return std::ranges::any_of(std::array{kReference, kCandidate}, [&](std::size_t side) {
    const auto& diagnosis = side == kReference ? tensor.unsharded : tensor.sharded;
    if (!diagnosis || !diagnosis->faulty() || found == errors.end()) return false;
    const Score& score = diagnosis->strict.value_or(diagnosis->score);
    return found->second[side] >= kConfirmedShare * score.rms * score.relative_noise;
  });
}

// After a reduction, every rank has the very same bits, which noise cannot hide. They are looked
// for in the results of the modules around the layer, and in what the next innermost module is
// given.
bool is_reduced_later(const StepGraph& graph, const Finding& cause) {
  using enum StepValue::Role;
  // A bare F.linear is no call of its own.
  std::string module = module_of(cause.layer);
  if (std::ranges::count(graph.calls, module, &ModuleCall::module) == 0) module = owner_of(module);
  const std::string tensor = shown_name(module) + cause.tensors.front().substr(cause.layer.size());
  const std::set<Index> parents = parent_calls(graph);
  std::vector<const StepValue*> partials(graph.rank_count());
  std::vector<bool> is_over(graph.rank_count());
  std::map<std::pair<std::string, double>, Index> ranks_with_bits;
  for (const auto& value : graph.values) {
    const StepValue*& partial = partials[value.rank];
    if (partial == nullptr && tensor_name(graph, value) == tensor) partial = &value;
    if (partial == nullptr || is_over[value.rank] || value.shape != partial->shape) continue;
    is_over[value.rank] = value.role == (partial->is_backward() ? grad_output : input) &&
                          !parents.contains(value.call);
    const bool is_around =
        value.role == partial->role && is_inside(graph.module_of(*partial), graph.module_of(value));
    if (!is_over[value.rank] && !is_around) continue;
    if (++ranks_with_bits[{tensor_name(graph, value), value.totals().bits}] == graph.rank_count())
      return true;
  }
  return false;
}

// A layer's record can mislead where a gradient is taken twice, or a weight has copies on some
// ranks only. End results that would have shown the fault then outrank it.
bool is_contradicted(const Finding& cause, const Ends& ends, const Judgement& layers) {
  const auto first =
      std::ranges::find(layers.tensors, cause.tensors.front(), &TensorJudgement::name);
  if (first == layers.tensors.end()) return false;
  const auto factor = cause.fit.find("factor");
  double size = 0;
  if (cause.cause == Cause::wrong_scale && first->phase != Phase::forward &&
      factor != cause.fit.end())
    size = std::abs(factor->second - 1);
  if (cause.cause == Cause::replicas_disagree && first->name.ends_with("/weight")) size = 1;
  const std::string module = module_of(cause.layer);
  return std::ranges::any_of(ends, [&](const EndComparison& end) {
    const std::string owner = shown_name(owner_of(end.result.name));
    return end.result.kind == ResultKind::gradient && !end.is_zero && end.result.limit < size &&
           (owner == module || owner == owner_of(module));
  });
}

void take_out(const std::function<bool(const TensorJudgement&)>& is_cleared, Judgement& layers) {
  std::erase_if(layers.tensors, is_cleared);
  const auto worst_in = [&](const std::optional<std::string>& layer) {
    std::optional<Verdict> worst;
    for (const auto& tensor : layers.tensors) {
      if (tensor.layer == layer.value_or(tensor.layer)) worst = std::max(worst, {tensor.verdict});
    }
    return worst;
  };
  const auto is_left = [&](const std::string& name) {
    return std::ranges::count(layers.tensors, name, &TensorJudgement::name) > 0;
  };
  if (layers.jump && !is_left(layers.jump->tensor)) layers.jump.reset();
  std::erase_if(layers.causes, [&](const Finding& each) {
    return each.is_fault() && std::ranges::none_of(each.tensors, is_left);
  });
  std::erase_if(layers.layers, [&](const auto& each) { return !worst_in(each.name); });
  for (auto& layer : layers.layers) layer.verdict = worst_in(layer.name).value_or(layer.verdict);
  layers.verdict = worst_in(std::nullopt).value_or(Verdict::identical);
  const auto first = std::ranges::find_if(
      layers.tensors, [](const auto& each) { return each.verdict != Verdict::identical; });
  layers.first_different =
      first == layers.tensors.end() ? std::nullopt : std::optional(module_of(first->layer));
}

}  // namespace

Place place_of_layer(const Judgement& layers, const std::string& layer) {
  const auto found = std::ranges::find(layers.layers, layer, &LayerSummary::name);
  if (found != layers.layers.end() && found->formula == ClipFormula(1, {}).name())
    return {Place::Kind::clip};
  return in_module(module_of(layer));
}

Strings clear_right_layers(const Matcher& matcher, const Ends& ends, Judgement& layers) {
  std::set<std::string> others;
  const bool are_ends_right = std::ranges::none_of(ends, &EndComparison::is_wrong);
  if (matcher.has_twins() && are_ends_right) {
    const RealErrors errors = real_errors_of(matcher, ends);
    for (const auto& tensor : layers.tensors) {
      if (is_fault(tensor.verdict) && !is_confirmed(tensor, errors) &&
          place_of_layer(layers, tensor.layer).kind == Place::Kind::module)
        others.insert(module_of(tensor.layer));
    }
  }
  std::set<std::string> right;
  for (const Finding& cause : layers.causes) {
    // Columns may be read in the order that they have, as those of a fused projection are.
    if ((cause.cause == Cause::shard_order && are_ends_right) ||
        (cause.cause == Cause::missing_reduction && is_reduced_later(matcher.candidate, cause)))
      right.insert(cause.tensors.begin(), cause.tensors.end());
    if (!matcher.has_twins() && are_ends_right && is_contradicted(cause, ends, layers))
      others.insert(module_of(cause.layer));
  }
  if (!others.empty() || !right.empty())
    take_out(
        [&](const auto& each) {
          return right.contains(each.name) || others.contains(module_of(each.layer));
        },
        layers);
  return {others.begin(), others.end()};
}

void clear_operand_faults(Judgement& layers) {
  std::set<std::string> names;
  for (const auto& tensor : layers.tensors) {
    if (!tensor.is_result && is_fault(tensor.verdict)) names.insert(module_of(tensor.layer));
  }
  if (!names.empty())
    take_out([&](const auto& each) { return names.contains(module_of(each.layer)); }, layers);
}

void clear_partial_sums(const std::vector<gap::Any>& gaps, Judgement& layers) {
  const auto is_partial = [](const gap::Any& each) {
    return std::holds_alternative<gap::PartialOutputs>(each);
  };
  std::set<std::string> names;
  for (const Finding& cause : layers.causes) {
    if (cause.cause == Cause::missing_reduction) names.insert(cause.layer);
  }
  if (!names.empty() && std::ranges::any_of(gaps, is_partial))
    take_out([&](const auto& each) { return names.contains(each.layer); }, layers);
}

void clear_overflows(Judgement& layers) {
  const auto has_overflowed = [](const TensorJudgement& each) {
    return each.verdict == Verdict::overflow || each.verdict == Verdict::inconclusive;
  };
  if (std::ranges::any_of(layers.tensors, has_overflowed))
    take_out([](const auto& each) { return each.phase != Phase::forward; }, layers);
}

std::optional<StepFault> fault_in_layers(const Judgement& layers) {
  const auto worst = std::ranges::max_element(layers.tensors, {}, &TensorJudgement::verdict);
  if (worst == layers.tensors.end() || !is_fault(worst->verdict)) return std::nullopt;
  const auto first = std::ranges::find_if(layers.tensors, is_fault, &TensorJudgement::verdict);
  return StepFault{.place = place_of_layer(layers, first->layer),
                   .tensor = first->name,
                   .pass = first->phase == Phase::forward ? StepPass::forward : StepPass::backward,
                   .verdict = worst->verdict};
}

}  // namespace shardiff
