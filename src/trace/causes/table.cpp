// The order in which the hypotheses are tried: for each stage, the most particular first.
#include "hypotheses.hpp"

namespace shardiff {
namespace {

using enum Culprit::Stage;

struct TableRow {
  std::vector<Culprit::Stage> stages;
  StepHypothesis* test;
  bool may_follow_from_setting = false;  // which is then named with it
};

// Sigmas resolve more than a noisy comparison does, and name lost precision better than twins.
std::optional<StepCause> finer_formula_cause(const DiagnosisContext& context, Culprit& culprit) {
  return context.matcher.has_twins() && !culprit.inaccuracy ? std::nullopt
                                                            : formula_cause(context, culprit);
}

// A projection's own result is wrong, so attention only inherits that.
std::optional<StepCause> own_order_cause(const DiagnosisContext& context, Culprit& culprit) {
  const bool has_parameters = std::ranges::any_of(context.parameters, [&](const auto& each) {
    return owner_of(each.name) == culprit.fault.place.module;
  });
  return has_parameters ? order_cause(context, culprit) : std::nullopt;
}

// Another implementation lays its weights out as it likes, so that explains nothing beside them.
std::optional<StepCause> nearby_order_cause(const DiagnosisContext& context, Culprit& culprit) {
  return context.matcher.candidate.is_other_implementation ? std::nullopt
                                                           : order_cause(context, culprit);
}

const std::vector<TableRow>& hypothesis_table() {
  static const std::vector<TableRow> kTable{
      {{start}, start_cause},
      {{forward, backward, gradient}, unreduced_cause},
      {{forward}, set_epsilon_cause},
      {{forward, backward, gradient, clip, accuracy}, finer_formula_cause},
      {{accuracy}, inaccuracy_cause},
      {{gradient}, early_clip_cause},
      {{gradient}, unseen_clip_cause},
      {{backward, gradient}, absent_cause},
      {{forward}, batch_norm_cause},
      {{forward, backward, gradient, result}, mismatch_cause},
      {{forward, backward, gradient}, factor_cause},
      {{forward}, positions_cause, true},
      {{forward}, fitted_epsilon_cause, true},
      {{forward}, own_order_cause},
      {{forward}, attention_cause, true},
      {{backward, gradient}, token_weights_cause},
      {{backward}, targets_cause},
      {{forward, backward}, local_pairs_cause},
      {{backward, gradient}, loss_term_cause},
      {{forward, backward}, rows_cause},
      {{forward}, fused_order_cause},
      {{forward}, nearby_order_cause},
      {{gradient}, terms_cause},
      {{gradient}, part_cause},
      {{forward, backward}, operator_factor_cause, true},
      {{forward}, setting_cause},
      {{clip}, clip_norm_cause},
      {{update}, optimizer_cause},
      {{update}, update_cause},
      {{forward, backward, gradient, clip}, formula_cause},
      {{forward, backward}, local_sum_cause},
  };
  return kTable;
}

}  // namespace

void name_cause(const DiagnosisContext& context, Culprit& culprit) {
  for (const auto& [stages, test, may_follow_from_setting] : hypothesis_table()) {
    auto cause =
        std::ranges::count(stages, culprit.stage) > 0 ? test(context, culprit) : std::nullopt;
    if (!cause) continue;
    if (const auto setting =
            may_follow_from_setting ? setting_cause(context, culprit) : std::nullopt)
      cause->setting = std::get<why::OtherSetting>(setting->evidence);
    // The cause says more than what stood out about the rows.
    if (culprit.value && !culprit.inaccuracy) culprit.fault.observation.reset();
    culprit.fault.cause = std::move(cause);
    return;
  }
  StepFault& fault = culprit.fault;
  if (culprit.stage != forward || fault.observation) return;
  if (const auto hint = fused_weight_hint(context, fault.place.module)) fault.observation = *hint;
}

}  // namespace shardiff
