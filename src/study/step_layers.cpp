#include "step_layers.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "capture_account.hpp"
#include "capture_layers.hpp"
#include "harmless_layouts.hpp"
#include "local_layers.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

// Twins have covered every element, so the sigmas need only enough to tell the arithmetic.
constexpr Index kSampleBesideTwins = 16384;

bool has_only_narrow_sums(const Judgement& layers) {
  return layers.verdict == Verdict::precision_loss &&
         std::ranges::all_of(layers.causes, [](const Finding& cause) {
           return !cause.is_fault() || cause.cause == Cause::low_precision_accumulation;
         });
}

Judgement judge_layers(const StepJudgement& step, Capture& full, Capture& sharded,
                       const Layouts& layouts, const JudgeOptions& options) {
  if (full.layers.empty() || sharded.layers.empty()) return {};
  if (full.steps && sharded.steps && ran_alike(*full.steps, *sharded.steps)) {
    try {
      static_cast<void>(account_for(full, sharded));
      Evidence evidence = paired_layers(full, sharded, layouts);
      // Operands that differ are looked into only where the twins have not cleared them.
      if (step.is_in_doubt || (step.has_twins && !step.place)) evidence.chain = Chain::vouched;
      evidence.skips_misfits = layouts.empty();
      Judgement paired = judge(evidence, options);
      if (!step.has_twins && blames_harmless_layout(paired, sharded))
        return judge_layers_locally(full, sharded, options);
      if (!has_only_narrow_sums(paired)) return paired;
      // Ranks that share the tokens have shorter sums, so one kernel is off by other amounts.
      Judgement local = judge_layers_locally(full, sharded, options);
      return is_fault(local.verdict) || local.tensors.empty() ? paired : local;
    } catch (const InputError&) {
      if (!layouts.empty()) throw;
    }
  }
  return judge_layers_locally(full, sharded, options);
}

// Layers that are far from their class's formula, and near their twins.
std::set<std::string> layers_with_other_formulas(const Judgement& layers,
                                                 const StepJudgement& step) {
  std::set<std::string> names;
  for (const auto& tensor : layers.tensors) {
    if (!is_fault(tensor.verdict) || tensor.layer == "clip") continue;
    const auto errors = step.real_errors.find(module_of(tensor.layer));
    bool is_confirmed = false;
    for (const std::size_t side : {0U, 1U}) {
      const auto& diagnosis = side == 0 ? tensor.unsharded : tensor.sharded;
      if (!diagnosis || !diagnosis->faulty() || errors == step.real_errors.end()) continue;
      const Score& score = diagnosis->strict.value_or(diagnosis->score);
      const double error = score.rms * score.relative_noise;
      is_confirmed = is_confirmed || errors->second[side] >= kConfirmedShare * error;
    }
    if (!is_confirmed) names.insert(tensor.layer);
  }
  return names;
}

Judgement judge_layers_beside_twins(const StepJudgement& step, Capture& full, Capture& sharded,
                                    const Layouts& layouts, const JudgeOptions& options) {
  Judgement layers = judge_layers(step, full, sharded, layouts, options);
  const auto others = layers_with_other_formulas(layers, step);
  if (others.empty()) return layers;
  for (Capture* capture : {&full, &sharded}) {
    std::erase_if(capture->layers, [&](const Layer& layer) {
      return others.contains(layer.name) || others.contains(module_of(layer.name));
    });
  }
  layers = judge_layers(step, full, sharded, layouts, options);
  layers.notes.push_back(fmt::format(
      "Only their twins judge {}, whose tensors do not fit the formula of a plain linear or norm "
      "layer.",
      listed({others.begin(), others.end()}, 3)));
  return layers;
}

// The step's place stands, and its module's own layer may know why.
void keep_causes_at(const FaultPlace& place, bool has_cause, Judgement& layers) {
  std::erase_if(layers.causes, [&](const Finding& cause) {
    return has_cause || module_of(cause.layer) != place.module || !cause.is_fault() ||
           cause.cause == Cause::inputs_differ;
  });
  layers.jump.reset();
  layers.first_faulty = place.module;
  layers.notes.clear();
}

void allow_lost_precision(StepJudgement& step, const Judgement& layers,
                          const JudgeOptions& options) {
  if (step.verdict != Verdict::precision_loss || !step.place || step.causes.empty()) return;
  Finding& cause = step.causes.front();
  if (!is_allowed(options, cause) && std::ranges::none_of(layers.causes, &Finding::allowed)) return;
  cause.allowed = true;
  if (step.place->pass == "start")
    step.missing.push_back({"The two sides start from other values, so their twins differ",
                            std::string(cause.remedy)});
  step.verdict = step.missing.empty() ? Verdict::rounding : Verdict::inconclusive;
  step.place.reset();
}

}  // namespace

Judgement judge_with_layers(StepJudgement& step, Capture& full, Capture& sharded,
                            const Layouts& layouts, JudgeOptions options) {
  const bool is_sampled = step.has_twins && options.sample == 0;
  if (is_sampled) options.sample = kSampleBesideTwins;
  Judgement whole = step.has_twins && !step.place
                        ? judge_layers_beside_twins(step, full, sharded, layouts, options)
                        : judge_layers(step, full, sharded, layouts, options);
  if (is_sampled)
    std::erase_if(whole.notes,
                  [](const auto& note) { return note.starts_with("Errors in sigmas"); });
  for (auto* name : {&whole.first_different, &whole.first_faulty}) {
    if (*name) *name = module_of(**name);
  }
  allow_lost_precision(step, whole, options);

  // Sigmas see more than noisy end results do, and name a loss of precision better than twins.
  const bool layers_know_more =
      is_fault(whole.verdict) && whole.verdict >= step.verdict &&
      (!step.place || !step.has_twins || (whole.verdict == step.verdict && step.twins_agree));
  const bool overflows = whole.verdict == Verdict::overflow && !step.has_twins;
  if (layers_know_more || overflows) {
    if (!whole.first_faulty && step.place) whole.first_faulty = step.place->module;
    if (std::ranges::any_of(whole.causes, &Finding::is_fault) || overflows) step.causes.clear();
    if (!whole.jump || overflows) step.place.reset();
  } else {
    if (step.place) keep_causes_at(*step.place, !step.causes.empty(), whole);
    const bool bits_differ =
        whole.verdict == Verdict::rounding && step.verdict == Verdict::identical;
    whole.verdict = bits_differ ? Verdict::rounding : step.verdict;
  }
  whole.causes.insert(whole.causes.begin(), step.causes.begin(), step.causes.end());
  whole.missing = step.missing;
  whole.notes.insert(whole.notes.begin(), step.notes.begin(), step.notes.end());
  if (!is_pass(whole.verdict)) step.rounding.reset();
  // Without the capture, near-ties can go different ways, and so further apart than they were here.
  if (!is_pass(whole.verdict) || step.near_ties > 0) {
    for (auto& tensor : whole.tensors) tensor.suggested.reset();
  }
  if (!step.has_twins && is_pass(whole.verdict))
    whole.notes.emplace_back(
        "Without twins, a fault that is smaller than rounding is not seen. python -m shardiff "
        "record and shardiff.capture() make twins by default, and find far smaller ones.");
  return whole;
}

}  // namespace shardiff
