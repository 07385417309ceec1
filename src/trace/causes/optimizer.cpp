// Compares the optimizers' settings and states, as they were when the step began.
#include <fmt/format.h>

#include "hypotheses.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

struct OwnedGroup {
  const OptimizerStep* update;
  const OptimizerStep::Group* group;
};

// Those that have the parameter, or else those with only flat or master tensors, which may.
std::vector<OwnedGroup> groups_with(const Steps& steps, Index step, const std::string& parameter) {
  std::vector<OwnedGroup> groups;
  for (const auto& update : steps.optimizer_steps) {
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

OptimizerDifference difference_of(std::string evidence, const char* remedy, bool changes_update) {
  return {{Cause::wrong_update, std::move(evidence), {}, remedy}, {}, changes_update};
}

std::optional<OptimizerDifference> setting_difference(const std::vector<OwnedGroup>& own,
                                                      const OwnedGroup& theirs) {
  const NamedNumbers& settings = theirs.group->settings;
  const OwnedGroup& nearest = *std::ranges::min_element(own, {}, [&](const OwnedGroup& each) {
    return other_settings(each.group->settings, settings).size();
  });
  const Strings names = other_settings(nearest.group->settings, settings);
  if (names.empty()) return std::nullopt;
  Strings parts;
  NamedNumbers fit;
  for (const auto& name : names) {
    fit[name] = settings.at(name);
    parts.push_back(fmt::format("{} is {:.7g} where the reference's is {:.7g}", name, fit[name],
                                nearest.group->settings.at(name)));
  }
  const bool always_acts =
      fit.contains("lr") || (fit.contains("weight_decay") && number_or_zero(settings, "lr") > 0);
  auto difference = difference_of(
      listed(parts, 3), "Give every rank's optimizer the same settings, groups and schedule.",
      always_acts && nearest.update->optimizer == theirs.update->optimizer);
  difference.finding.fit = std::move(fit);
  return difference;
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
  constexpr const char* kRemedy =
      "Keep the optimizer's state from step to step, and save and load every rank's part of it.";
  const NamedNumbers* own = state_of(reference, parameter);
  const NamedNumbers* theirs = state_of(candidate, parameter);
  if (own == nullptr || theirs == nullptr) return std::nullopt;
  const bool is_same_class = reference.optimizer == candidate.optimizer;
  const double steps = number_or_zero(*theirs, "step");
  if (is_same_class && steps != number_or_zero(*own, "step"))
    return difference_of(fmt::format("its state has counted {} steps, and the reference's {}",
                                     steps, number_or_zero(*own, "step")),
                         kRemedy, true);
  const auto has_values = [](const NamedNumbers& state) {
    return std::ranges::any_of(
        state, [](const auto& entry) { return entry.first != "step" && entry.second > 0; });
  };
  // A shard's whole state is zero if it has had no gradient, as for tokens that did not occur.
  for (const auto& [name, size] : *own) {
    const bool is_absent = is_same_class && !theirs->contains(name);
    const bool is_zero = theirs->contains(name) && theirs->at(name) == 0;
    if (name != "step" && size > 0 && (is_absent || is_zero))
      return difference_of(fmt::format("its {} is {} before the step, and the reference's is not",
                                       name, is_absent ? "missing" : "zero"),
                           kRemedy, is_same_class && has_values(*theirs));
  }
  if (is_same_class && !has_values(*own) && has_values(*theirs))
    return difference_of("it has a state from earlier steps, and the reference's has none", kRemedy,
                         false);
  return std::nullopt;
}

}  // namespace

std::optional<OptimizerDifference> optimizer_difference(const Scene& scene,
                                                        const std::string& parameter) {
  const Steps& reference = scene.matcher.reference;
  const SharedParameter& shared = scene.parameter(parameter);
  const auto own = groups_with(reference, scene.step, shared.first_name);
  if (own.empty()) return std::nullopt;
  const auto all = groups_with(reference, scene.step, "");
  const std::string& name = shared.candidate.held.front().piece->names.front();
  std::optional<OptimizerDifference> found;
  for (const OwnedGroup& theirs : groups_with(scene.matcher.candidate, scene.step, name)) {
    auto difference = setting_difference(theirs.group->parameters.empty() ? all : own, theirs);
    if (!difference) difference = state_difference(*own.front().update, *theirs.update, name);
    if (!difference) continue;
    if (!found) found = difference;
    if (difference->finding.evidence == found->finding.evidence &&
        std::ranges::count(found->ranks, theirs.update->rank) == 0)
      found->ranks.push_back(theirs.update->rank);
  }
  return found;
}

}  // namespace shardiff
