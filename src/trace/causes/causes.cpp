#include "causes.hpp"

#include <fmt/format.h>

#include "../clipped.hpp"
#include "hypotheses.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "slices.hpp"

namespace shardiff {
namespace {

bool has_cause(const StepFault& fault, Cause cause) {
  return fault.cause && fault.cause->cause == cause;
}

// One rank from each set of those that agree: a named group if there is one.
std::vector<Index> unreduced_ranks(const Scene& scene, const EndResult& gradient) {
  const Steps& steps = scene.matcher.candidate;
  const auto pair =
      scene.wholes(scene.parameter(gradient.name), EndPiece::Kind::gradient, scene.step);
  const auto classes = equal_classes(pair[1], 2 * gradient.limit * pair[0].size());
  std::map<Index, std::size_t> class_of;  // by global rank
  std::vector<Index> firsts;
  for (const auto& equal : classes) {
    if (equal.front()->likeness != classes.front().front()->likeness) continue;
    for (const auto* each : equal) class_of[steps.global_ranks[each->piece->rank]] = firsts.size();
    firsts.push_back(steps.global_ranks[equal.front()->piece->rank]);
  }
  for (const auto& [ranks, names] : steps.axes) {
    std::set<std::size_t> met;
    for (const Index rank : ranks) {
      if (class_of.contains(rank)) met.insert(class_of[rank]);
    }
    if (met.size() == firsts.size() && ranks.size() == firsts.size()) return ranks;
  }
  return firsts;
}

void add_axis(const Scene& scene, const Culprit& culprit, Finding& finding) {
  const Steps& steps = scene.matcher.candidate;
  std::vector<Index> ranks;
  if (culprit.partial_sum) {
    for (const Index value : scene.matcher.match_of(*culprit.partial_sum).summands)
      ranks.push_back(steps.global_ranks[steps.values[value].rank]);
  } else if (culprit.end != nullptr && culprit.end->result.kind == "gradient") {
    ranks = unreduced_ranks(scene, culprit.end->result);
  }
  if (std::set(ranks.begin(), ranks.end()).size() < 2) return;
  finding.evidence += ". The reduction is missing over " + ranks_text(ranks);
  if (const auto axis = steps.axes.find(ranks); axis != steps.axes.end())
    finding.evidence +=
        ", the mesh axis " + joined({axis->second.begin(), axis->second.end()}, " or ");
}

std::optional<Finding> forward_cause(const Scene& scene, Index value, const StepFault& fault) {
  const std::string& module = fault.place.module;
  const auto setting = settings_fault(scene, module);
  if (setting && has_cause(*setting, Cause::wrong_epsilon)) return setting->cause;
  if (fault.cause) return fault.cause;
  std::optional<Finding> finding = positions_cause(scene, value);
  if (!finding) finding = epsilon_cause(scene, value);
  if (!finding) finding = attention_cause(scene, value, module);
  if (finding && setting && setting->cause) finding->evidence += ": " + setting->cause->evidence;
  if (!finding) finding = rows_cause(scene, value);
  if (!finding) finding = order_cause(scene, module);
  return finding || !setting ? finding : setting->cause;
}

void name_in_value(const Scene& scene, Index value, StepFault& fault) {
  if (!scene.matcher.reference.values[value].is_backward()) {
    fault.cause = forward_cause(scene, value, fault);
    if (!fault.cause && fault.place.observation.empty())
      fault.place.observation = fused_weight_hint(scene, fault.place.module);
  } else if (fault.place.module != "loss") {
    if (!fault.cause) fault.cause = rows_cause(scene, value);
  } else if (const auto weights = token_weights_fault(scene);
             weights && has_cause(fault, Cause::token_weights)) {
    fault.cause = weights->cause;
    fault.place.ranks = weights->place.ranks;
  } else if (!fault.cause) {
    fault.cause = targets_cause(scene, value);
  }
}

void name_in_gradient(const Scene& scene, const std::vector<EndComparison>& ends,
                      const EndResult& gradient, StepFault& fault) {
  const bool all_are_wrong =
      std::ranges::all_of(ends, [](const auto& end) { return end.is_zero || end.fault; });
  if (const auto clip = all_are_wrong ? local_clip_fault(scene, gradient.limit) : std::nullopt) {
    fault = *clip;
    return;
  }
  // Clipping would have taken a factor on the loss out again.
  if (fault.place.module == "loss" && was_clipped(scene.matcher.reference, scene.step) &&
      !has_known_clip(scene.matcher.candidate, scene.step)) {
    fault.place.module = "clip";
    fault.place.observation = "Every gradient has this factor, after the reference's were clipped.";
    if (fault.cause)
      fault.cause->remedy = "Clip both sides to the same limit, by the norm of the whole gradient.";
    return;
  }
  // Ranks may scale their losses as they like, if the reduction makes up for it.
  const bool most_are_wrong =
      2 * std::ranges::count_if(ends, &EndComparison::is_wrong) > std::ssize(ends);
  if (const auto weights =
          most_are_wrong && !fault.cause ? token_weights_fault(scene) : std::nullopt) {
    fault = *weights;
    return;
  }
  if (!fault.cause) fault.cause = terms_cause(scene, gradient);
  const auto factor = narrow_down(scene, gradient, fault.place);
  if (!factor || fault.cause) return;
  if (std::abs(*factor) <= kSameWeight) {
    fault.cause = {Cause::dropped_terms,
                   "this part of it is zero",
                   {},
                   "Check the bounds of each rank's shard, and of each bucket that is reduced."};
  } else {
    fault.place.factor = factor;
    fault.cause = {Cause::wrong_scale,
                   fmt::format("this part of it is {:.7g} times the reference's", *factor),
                   {{"factor", *factor}}};
  }
}

// Such as "the optimizer is Adam, and the reference's is AdamW".
std::string other_class(const Scene& scene) {
  std::array<std::set<std::string>, 2> classes;
  for (const std::size_t side : {0U, 1U}) {
    for (const auto& each :
         (side == 0 ? scene.matcher.reference : scene.matcher.candidate).optimizer_steps)
      classes[side].insert(each.optimizer);
    classes[side].erase("");
  }
  if (classes[0] == classes[1] || classes[0].empty() || classes[1].empty()) return "";
  return fmt::format(". The optimizer is {}, and the reference's is {}",
                     listed({classes[1].begin(), classes[1].end()}, 2),
                     listed({classes[0].begin(), classes[0].end()}, 2));
}

}  // namespace

void name_cause(const Scene& scene, const std::vector<EndComparison>& ends, Culprit& culprit) {
  StepFault& fault = culprit.fault;
  const bool had_cause = fault.cause.has_value();
  if (fault.cause && fault.cause->cause == Cause::missing_reduction) {
    add_axis(scene, culprit, *fault.cause);
  } else if (culprit.value) {
    name_in_value(scene, *culprit.value, fault);
  } else if (culprit.end != nullptr && culprit.end->result.kind == "gradient") {
    name_in_gradient(scene, ends, culprit.end->result, fault);
  }
  if (fault.cause && !had_cause && culprit.value) fault.place.observation.clear();
}

StepFault update_fault(const Scene& scene, const std::vector<EndComparison>& updates) {
  const EndComparison& first = *std::ranges::find_if(updates, &EndComparison::is_wrong);
  StepFault fault = first.fault.value_or(StepFault{});
  fault.place.module = "optimizer";
  fault.place.factor.reset();
  const auto factor = narrow_down(scene, first.result, fault.place);
  const std::string share = fmt::format("From equal gradients, {} of {} got other values.",
                                        std::ranges::count_if(updates, &EndComparison::is_wrong),
                                        counted(std::ssize(updates), "parameter"));
  fault.place.observation = share;
  if (const auto difference = optimizer_difference(scene, first.result.name)) {
    fault.place.ranks = difference->ranks;
    fault.cause = difference->finding;
  } else if (factor && std::abs(*factor) <= kSameWeight) {
    fault.cause = {Cause::wrong_update,
                   "it did not change, and the reference's did",
                   {},
                   "Give it to the optimizer, and copy each updated shard back to every rank that "
                   "holds it."};
  } else if (factor) {
    fault.cause = {Cause::wrong_update,
                   fmt::format("it changed {:.7g} times as much as the reference's{}", *factor,
                               other_class(scene)),
                   {{"factor", *factor}}};
  } else {
    fault.cause = {Cause::wrong_update,
                   "no setting that was captured differs, so look at the state, and at statistics "
                   "that are taken over a shard in place of the whole" +
                       other_class(scene)};
  }
  return fault;
}

std::optional<StepFault> fault_in_epsilons(const Scene& scene) {
  std::set<std::string> seen;
  for (const auto& call : scene.matcher.reference.calls) {
    if (!seen.insert(call.module).second ||
        std::ranges::none_of(call.settings,
                             [](const auto& entry) { return is_epsilon(entry.first); }))
      continue;
    auto fault = settings_fault(scene, shown_name(call.module));
    if (fault && has_cause(*fault, Cause::wrong_epsilon)) return fault;
  }
  return std::nullopt;
}

std::optional<StepFault> fault_in_optimizers(const Scene& scene,
                                             const std::vector<EndComparison>& updates) {
  for (const auto& update : updates) {
    const auto difference =
        update.is_zero ? std::nullopt : optimizer_difference(scene, update.result.name);
    if (difference && difference->changes_update)
      return StepFault{
          {"optimizer", update.result.name, "update", scene.step + 1, difference->ranks},
          difference->finding};
  }
  return std::nullopt;
}

}  // namespace shardiff
