#include <fmt/format.h>

#include <algorithm>

#include "jump.hpp"
#include "layer_judge.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/progress.hpp"

namespace shardiff {
namespace {

// Forward through the layers, backward through them in reverse, and then the update.
void put_in_execution_order(Chain chain, Judgement& judgement) {
  std::map<std::string, Index> position;
  for (const auto& layer : judgement.layers) position.emplace(layer.name, std::ssize(position));
  std::ranges::stable_sort(judgement.tensors, {}, [&](const TensorJudgement& tensor) {
    const bool reversed = tensor.phase == Phase::backward && chain != Chain::none;
    return std::pair(tensor.phase, position.at(tensor.layer) * (reversed ? -1 : 1));
  });
  std::map<std::string, Index> order;
  for (const auto& tensor : judgement.tensors) order.emplace(tensor.name, std::ssize(order));
  std::ranges::stable_sort(judgement.causes, {}, [&](const Finding& finding) {
    return std::pair(!finding.is_fault() || finding.allowed, order[finding.tensors.front()]);
  });
}

// An activation that differs passes as inherited only if something earlier can answer for it.
void blame_first_uninherited(Judgement& judgement) {
  bool differed = false;
  for (auto& tensor : judgement.tensors) {
    if (is_fault(tensor.verdict)) return;
    auto fault = tensor.own_fault;
    if (!fault && tensor.find_pattern && (!differed || tensor.has_tokens))
      fault = tensor.find_pattern(differed ? kSmallestIfLater : kSmallestCertain);
    // A parameter's gradient is no later layer's input.
    differed = differed || (tensor.has_tokens && tensor.difference.different > 0);
    if (!fault) continue;
    tensor.verdict = Verdict::defect;
    tensor.inherited = false;
    judgement.causes.insert(judgement.causes.begin(),
                            fault->found_in("sharded", tensor.name, tensor.layer));
    return;
  }
}

// A tolerance that was fitted to a fault, or to a part of the evidence, would hide what it missed.
void withhold_doubtful_tolerances(Judgement& judgement) {
  if (is_pass(judgement.verdict)) return;
  for (auto& tensor : judgement.tensors) {
    if (tensor.inherited || judgement.verdict == Verdict::inconclusive) tensor.suggested.reset();
  }
}

void note_shared_inaccuracies(Judgement& judgement) {
  std::map<std::string, Strings> by_cause;
  std::map<std::string, std::string> example;
  for (const auto& [tensor, finding] : judgement.shared_inaccuracies) {
    const std::string name = finding ? word_for(finding->cause) : "";
    by_cause[name].push_back(tensor);
    if (finding) example.try_emplace(name, finding->evidence);
  }
  for (const auto& [name, tensors] : by_cause) {
    judgement.notes.push_back(fmt::format(
        "Both sides are off in the same way in {}, so sharding is not the reason, and they were "
        "only compared with each other. {}",
        listed(tensors, 3),
        name.empty() ? "That layer may compute another formula than its class's name says."
                     : fmt::format("The first shows {}: {}.", name, example[name])));
  }
}

// Zeros stay zeros under nearly any fault. False if the phase has no result.
bool only_zeros(const Judgement& judgement, std::optional<Phase> phase) {
  bool any = false;
  for (const auto& tensor : judgement.tensors) {
    if (!tensor.is_result || tensor.phase != phase.value_or(tensor.phase)) continue;
    any = true;
    for (const auto& side : {tensor.unsharded, tensor.sharded}) {
      if (side && side->score.occupied > 0) return false;
    }
  }
  return any;
}

// One entry stands for all, with the first one's figures.
void add_doubtful_results(Judgement& judgement) {
  Strings doubtful;
  Missing first_doubt;
  for (const auto& tensor : judgement.tensors) {
    for (const auto* side : {&tensor.unsharded, &tensor.sharded}) {
      const auto doubt = *side ? (*side)->missing : std::nullopt;
      if (!doubt) continue;
      if (doubtful.empty()) first_doubt = *doubt;
      doubtful.push_back(tensor.name);
    }
  }
  if (!doubtful.empty())
    judgement.missing.push_back(
        {fmt::format("In {}, {}", listed(doubtful, 3), first_doubt.what), first_doubt.remedy});
}

// What a pass would have needed.
void add_missing_evidence(const Evidence& evidence, Judgement& judgement) {
  judgement.missing.insert(judgement.missing.begin(), evidence.missing.begin(),
                           evidence.missing.end());
  add_doubtful_results(judgement);
  Strings tensors;
  Index unjudged = 0;
  for (const auto& tensor : judgement.tensors) {
    const auto count = [&](Index Score::* which) {
      return std::max(tensor.unsharded ? tensor.unsharded->score.*which : 0,
                      tensor.sharded ? tensor.sharded->score.*which : 0);
    };
    unjudged += count(&Score::unjudged);
    if (count(&Score::unjudged) > 0) tensors.push_back(tensor.name);
  }
  if (unjudged > 0) {
    const std::string what = fmt::format(
        "{} of {} could not be judged: the operands hold NaN or infinity, or a row has no variance "
        "and no epsilon",
        counted(unjudged, "element"), listed(tensors, 3));
    // The fault that was found is likely to be where they come from.
    if (is_fault(judgement.verdict)) {
      judgement.notes.push_back(what + '.');
    } else {
      judgement.missing.push_back(
          {what, "Find the first step that gives NaN or infinity, and judge that one."});
    }
  } else if (is_pass(judgement.verdict) && only_zeros(judgement, std::nullopt)) {
    judgement.missing.push_back(
        {"Every result is empty or zero",
         "Use a batch with at least one token, and values that are not all zero."});
  } else if (is_pass(judgement.verdict) && is_captured(evidence.chain) &&
             only_zeros(judgement, Phase::backward)) {
    judgement.missing.push_back(
        {"Every gradient is zero",
         "Check that some token counts in the loss, and that the gradients do not underflow."});
  }
  if (!judgement.missing.empty())
    judgement.verdict = std::max(judgement.verdict, Verdict::inconclusive);
}

void summarise_layers(Judgement& judgement) {
  for (const auto& tensor : judgement.tensors) {
    LayerSummary& layer = *std::ranges::find(judgement.layers, tensor.layer, &LayerSummary::name);
    // A jump lies before the layer, which is not at fault itself.
    const bool jumped = judgement.jump && judgement.jump->tensor == tensor.name;
    const Verdict verdict = jumped ? Verdict::rounding : tensor.verdict;
    layer.verdict = std::max(layer.verdict, verdict);
    judgement.verdict = std::max(judgement.verdict, tensor.verdict);
    if (tensor.phase != Phase::backward) {
      double& size = tensor.is_result ? layer.output_difference : layer.input_difference;
      size = std::max(size, tensor.relative_difference);
      layer.inherited = layer.inherited || (tensor.inherited && !tensor.is_result);
    }
    if (!judgement.first_different && tensor.verdict != Verdict::identical &&
        tensor.difference.different > 0)
      judgement.first_different = tensor.layer;
    if (!judgement.first_faulty && is_fault(verdict)) judgement.first_faulty = tensor.layer;
  }
}

void note_weak_passes(Judgement& judgement) {
  const TensorJudgement* weakest = nullptr;
  double hidden = kWeakPass;
  for (const auto& tensor : judgement.tensors) {
    for (const auto& side : {tensor.unsharded, tensor.sharded}) {
      if (!side) continue;
      if (is_fault(tensor.verdict) || side->score.relative_noise <= hidden) continue;
      hidden = side->score.relative_noise;
      weakest = &tensor;
    }
  }
  if (weakest != nullptr) {
    judgement.notes.push_back(
        fmt::format("Rounding noise in {} is {} of its size, so a pass there means little. "
                    "Cancellation, subnormals, constant rows or many ranks do this.",
                    weakest->name, percent(hidden)));
  }
}

}  // namespace

void report_cause(std::vector<Finding>& causes, Finding finding) {
  // Each layer answers for its own faults. One entry is enough for each kind of rounding, and
  // one for each kind of allowance.
  const auto same = std::ranges::find_if(causes, [&](const Finding& other) {
    if (other.cause != finding.cause || other.allowed != finding.allowed) return false;
    return finding.is_fault() ? other.layer == finding.layer
                              : other.basis.has_value() == finding.basis.has_value();
  });
  if (same == causes.end()) {
    causes.push_back(std::move(finding));
    return;
  }
  if (same->side != finding.side) same->side = "both";
  const std::string& tensor = finding.tensors.front();
  if (tensor != same->tensors.front() && same->further.insert(tensor).second)
    same->tensors.push_back(tensor);
}

bool is_allowed(const JudgeOptions& options, const Finding& finding) {
  return finding.is_fault() && std::ranges::any_of(options.allow, [&](const Allowance& allowance) {
           return allowance.cause == finding.cause &&
                  (allowance.fewest_bits == 0 ||
                   (finding.fit.contains("mantissa_bits") &&
                    finding.fit.at("mantissa_bits") >= allowance.fewest_bits));
         });
}

Tolerance tolerance_in_force(const JudgeOptions& options, DType a, DType b) {
  const Tolerance usual = default_tolerance(a, b);
  return {options.rtol.value_or(usual.rtol), options.atol.value_or(usual.atol)};
}

Judgement judge(const Evidence& evidence, const JudgeOptions& options, bool with_maps) {
  Judgement judgement;
  const Progress progress;
  for (Index done = 0; const auto& layer : evidence.layers) {
    progress.update("judging layer", ++done, std::ssize(evidence.layers));
    if (judge_layer(evidence, layer, options, with_maps, judgement))
      judgement.layers.push_back({layer.name, std::string(layer.formula->name())});
  }
  if (evidence.missing.empty() && !evidence.skips_misfits &&
      std::ranges::none_of(judgement.tensors, &TensorJudgement::is_result)) {
    throw InputError(
        "no result is in both the unsharded file and a rank's. Map names with --name {}=NAME",
        evidence.layers.front().formula->result_names().front());
  }
  put_in_execution_order(evidence.chain, judgement);
  if (evidence.chain != Chain::none && evidence.chain != Chain::inputs_checked)
    find_jump(judgement);
  blame_first_uninherited(judgement);
  summarise_layers(judgement);
  add_missing_evidence(evidence, judgement);
  withhold_doubtful_tolerances(judgement);
  note_shared_inaccuracies(judgement);
  note_weak_passes(judgement);
  if (options.sample > 0 && options.mentions_sample) {
    judgement.notes.push_back(
        fmt::format("Errors in sigmas cover random tiles with about {} elements of each tensor. "
                    "The bitwise and tolerance diffs cover all.",
                    options.sample));
  }
  return judgement;
}

}  // namespace shardiff
