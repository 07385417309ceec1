// Compares the optimizers' settings and states, as they were when the step began.
#include "hypotheses.hpp"

namespace shardiff {
namespace {

struct OptimizerDifference {
  why::Any evidence;
  bool changes_update = false;  // whatever the gradients are
  bool changes_state = false;   // which only the next update shows
  std::vector<Index> ranks{};
};

bool weighs_history(const std::string& setting) {
  constexpr std::array kNames{"betas[0]", "betas[1]", "momentum", "dampening", "alpha", "rho"};
  return std::ranges::count(kNames, setting) > 0;
}

struct OwnedGroup {
  const OptimizerStep* update;
  const OptimizerStep::Group* group;
};

// Those that have the parameter, or else those with only flat or master tensors, which may.
std::vector<OwnedGroup> groups_with(const StepGraph& graph, Index step,
                                    const std::string& parameter) {
  std::vector<OwnedGroup> groups;
  for (const auto& update : graph.optimizer_steps) {
    for (const auto& group : update.groups) {
      if (update.step == step &&
          (parameter.empty() || group.parameters.empty() || group.parameters.contains(parameter)))
        groups.push_back({&update, &group});
    }
  }
  const auto is_nameless = [](const OwnedGroup& each) { return each.group->parameters.empty(); };
  if (!parameter.empty() && !std::ranges::all_of(groups, is_nameless))
    std::erase_if(groups, is_nameless);
  return groups;
}

Strings other_settings(const NamedNumbers& own, const NamedNumbers& theirs) {
  Strings names;
  for (const auto& [name, number] : theirs) {
    const auto wanted = own.find(name);
    if (wanted != own.end() &&
        std::abs(number - wanted->second) > kSameSetting * std::abs(wanted->second))
      names.push_back(name);
  }
  return names;
}

double number_or_zero(const NamedNumbers& numbers, const std::string& name) {
  const auto found = numbers.find(name);
  return found == numbers.end() ? 0 : found->second;
}

std::optional<OptimizerDifference> setting_difference(const std::vector<OwnedGroup>& own,
                                                      const OwnedGroup& theirs) {
  const NamedNumbers& settings = theirs.group->settings;
  const OwnedGroup& nearest = *std::ranges::min_element(own, {}, [&](const OwnedGroup& each) {
    return other_settings(each.group->settings, settings).size();
  });
  const Strings names = other_settings(nearest.group->settings, settings);
  if (names.empty()) return std::nullopt;
  why::OptimizerSettings found;
  for (const auto& name : names)
    found.settings.push_back({name, {settings.at(name), nearest.group->settings.at(name)}});
  const bool always_acts =
      std::ranges::count(names, "lr") > 0 ||
      (std::ranges::count(names, "weight_decay") > 0 && number_or_zero(settings, "lr") > 0);
  const bool is_same_class = nearest.update->optimizer == theirs.update->optimizer;
  return OptimizerDifference{found, always_acts && is_same_class,
                             is_same_class && std::ranges::any_of(names, weighs_history)};
}

const NamedNumbers* state_of(const OptimizerStep& update, const std::string& parameter) {
  for (const auto& name : {parameter, std::string()}) {
    if (const auto found = update.states.find(name); found != update.states.end())
      return &found->second;
  }
  return nullptr;
}

std::optional<OptimizerDifference> state_difference(const OptimizerStep& reference,
                                                    const OptimizerStep& candidate,
                                                    const std::string& parameter) {
  using State = why::OptimizerState;
  const NamedNumbers* own = state_of(reference, parameter);
  const NamedNumbers* theirs = state_of(candidate, parameter);
  if (own == nullptr || theirs == nullptr) return std::nullopt;
  const bool is_same_class = reference.optimizer == candidate.optimizer;
  const double steps = number_or_zero(*theirs, "step");
  if (is_same_class && steps != number_or_zero(*own, "step"))
    return OptimizerDifference{State{State::What::steps, "", {steps, number_or_zero(*own, "step")}},
                               true};
  const auto has_values = [](const NamedNumbers& state) {
    return std::ranges::any_of(
        state, [](const auto& entry) { return entry.first != "step" && entry.second > 0; });
  };
  // A shard's whole state is zero if it has had no gradient, as for tokens that did not occur.
  for (const auto& [name, size] : *own) {
    const bool is_absent = is_same_class && !theirs->contains(name);
    const bool is_zero = theirs->contains(name) && theirs->at(name) == 0;
    if (name != "step" && size > 0 && (is_absent || is_zero))
      return OptimizerDifference{State{is_absent ? State::What::missing : State::What::zero, name},
                                 is_same_class && has_values(*theirs)};
  }
  if (is_same_class && !has_values(*own) && has_values(*theirs))
    return OptimizerDifference{State{State::What::extra}};
  return std::nullopt;
}

std::optional<OptimizerDifference> optimizer_difference(const DiagnosisContext& context,
                                                        const std::string& parameter) {
  const StepGraph& reference = context.matcher.reference;
  const SharedParameter& shared = context.parameter(parameter);
  const auto own = groups_with(reference, context.step, shared.first_name);
  if (own.empty()) return std::nullopt;
  const auto all = groups_with(reference, context.step, "");
  const std::string& name = shared.candidate.first().names.front();
  std::optional<OptimizerDifference> found;
  for (const OwnedGroup& theirs : groups_with(context.matcher.candidate, context.step, name)) {
    auto difference = setting_difference(theirs.group->parameters.empty() ? all : own, theirs);
    if (!difference) difference = state_difference(*own.front().update, *theirs.update, name);
    if (!difference) continue;
    if (!found) found = difference;
    if (difference->evidence.index() == found->evidence.index() &&
        std::ranges::count(found->ranks, theirs.update->rank) == 0)
      found->ranks.push_back(theirs.update->rank);
  }
  return found;
}

}  // namespace

std::optional<StepCause> optimizer_cause(const DiagnosisContext& context, Culprit& culprit) {
  const auto difference = optimizer_difference(context, culprit.end->result.name);
  if (!difference) return std::nullopt;
  culprit.fault.ranks = difference->ranks;
  return StepCause{Cause::wrong_update, Basis::recomputed, difference->evidence};
}

// From equal gradients, any other update is the optimizer's. Only a factor says more.
std::optional<StepCause> update_cause(const DiagnosisContext& context, Culprit& culprit) {
  std::array<std::set<std::string>, 2> classes;
  for (const std::size_t side : {kReference, kCandidate}) {
    for (const auto& each : context.matcher.side(side).optimizer_steps)
      classes[side].insert(each.optimizer);
    classes[side].erase("");
  }
  why::OtherUpdate update{culprit.part_factor, {}};
  if (classes[0] != classes[1] && !classes[0].empty() && !classes[1].empty())
    update.optimizers = {Strings(classes[1].begin(), classes[1].end()),
                         Strings(classes[0].begin(), classes[0].end())};
  if (update.factor && std::abs(*update.factor) <= kSameWeight) update.factor = 0;
  return StepCause{Cause::wrong_update, update.factor ? Basis::recomputed : Basis::allowed, update};
}

std::optional<StepFault> fault_in_optimizers(const DiagnosisContext& context) {
  for (const auto& update : context.ends) {
    const auto found =
        update.is_zero ? std::nullopt : optimizer_difference(context, update.result.name);
    const bool is_noisy = update.limit_on_values > kLargestTwinNoise;
    if (!found || !(found->changes_state || (is_noisy && found->changes_update))) continue;
    StepFault fault{{Place::Kind::optimizer},
                    update.result.name,
                    StepPass::update,
                    context.step + 1,
                    found->ranks};
    fault.cause = {Cause::wrong_update, Basis::recomputed, found->evidence};
    return fault;
  }
  return std::nullopt;
}

}  // namespace shardiff
