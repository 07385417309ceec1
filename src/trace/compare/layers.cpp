#include "layers.hpp"

#include <algorithm>

#include "shardiff/capture/capture.hpp"
#include "shardiff/ops/clip/formula.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

// For each module and side, how far its real values and gradients are from their twins at most.
using RealErrors = std::map<std::string, std::array<double, 2>>;

RealErrors real_errors_of(const Matcher& matcher, const std::vector<EndComparison>& ends) {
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

// A partial sum may be reduced after its layer, and columns may be read in the order that they
// have. The next whole tensor then agrees.
bool is_put_right_later(const Matcher& matcher, const MatchStatuses& statuses,
                        const std::string& tensor) {
  const StepGraph& graph = matcher.reference;
  const auto own = std::ranges::find_if(
      graph.values, [&](const StepValue& value) { return tensor_name(graph, value) == tensor; });
  if (own == graph.values.end()) return false;
  for (Index next = own - graph.values.begin() + 1; next < std::ssize(graph.values); ++next) {
    const StepValue& value = graph.values[next];
    const MatchStatus status = statuses.of(next);
    const bool is_made_of_it =
        value.role != own->role || (value.call < own->call) != own->is_backward();
    if (status == MatchStatus::unknown || matcher.match_of(next).is_partial || !is_made_of_it)
      continue;
    return status == MatchStatus::agrees && value.is_backward() == own->is_backward();
  }
  return false;
}

void take_out(const std::set<std::string>& names, Judgement& layers) {
  const auto is_named = [&](const std::string& layer) { return names.contains(module_of(layer)); };
  std::erase_if(layers.tensors, [&](const auto& each) { return is_named(each.layer); });
  std::erase_if(layers.layers, [&](const auto& each) { return is_named(each.name); });
  std::erase_if(layers.causes,
                [&](const Finding& each) { return each.is_fault() && is_named(each.layer); });
}

}  // namespace

Place place_of_layer(const Judgement& layers, const std::string& layer) {
  const auto found = std::ranges::find(layers.layers, layer, &LayerSummary::name);
  if (found != layers.layers.end() && found->formula == ClipFormula(1, {}).name())
    return {Place::Kind::clip};
  return in_module(module_of(layer));
}

Strings clear_right_layers(const Matcher& matcher, const MatchStatuses& statuses,
                           const std::vector<EndComparison>& ends, Judgement& layers) {
  std::set<std::string> others;
  if (matcher.has_twins() && std::ranges::none_of(ends, &EndComparison::is_wrong)) {
    const RealErrors errors = real_errors_of(matcher, ends);
    for (const auto& tensor : layers.tensors) {
      if (is_fault(tensor.verdict) && !is_confirmed(tensor, errors) &&
          place_of_layer(layers, tensor.layer).kind == Place::Kind::module)
        others.insert(module_of(tensor.layer));
    }
  }
  std::set<std::string> right = others;
  for (const Finding& cause : layers.causes) {
    const bool is_layout =
        cause.cause == Cause::missing_reduction || cause.cause == Cause::shard_order;
    if (is_layout && is_put_right_later(matcher, statuses, cause.tensors.front()))
      right.insert(module_of(cause.layer));
  }
  take_out(right, layers);
  return {others.begin(), others.end()};
}

std::optional<Jump> jump_at(const Matcher& matcher, Index value, const StepFault& fault,
                            const Judgement& layers) {
  using enum StepValue::Role;
  const StepGraph& graph = matcher.reference;
  const auto is_layer = [&](Index each, auto forward, auto backward) {
    const StepValue& own = graph.values[each];
    return (own.role == forward || own.role == backward) &&
           std::ranges::count(layers.layers, graph.module_of(own), &LayerSummary::name) > 0;
  };
  if (!is_layer(value, input, grad_output)) return std::nullopt;
  Index before = value;
  while (before >= 0 && !is_layer(before, output, grad_input)) --before;
  return Jump{before < 0 ? "" : graph.module_of(graph.values[before]),
              graph.module_of(graph.values[value]),
              graph.values[value].is_backward() ? Phase::backward : Phase::forward,
              before < 0 ? 0 : matcher.match_of(before).difference,
              fault.difference.value_or(HUGE_VAL),
              fault.tensor,
              fault.factor};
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
