// The rule for passing. Nothing else gives a step its verdict.
//
// A step passes if no fault was found, no evidence is missing, and every end result that either
// side has was compared, finely enough. In each step, at least one of them is not zero.
// Compiled code is held to rounding, in whatever dtype it has.
#include "verdict.hpp"

#include <algorithm>
#include <utility>

#include "compare/compare.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

bool is_allowed(const JudgeOptions& options, const StepCause& cause, const Judgement& layers) {
  // --allow tf32 asks for the bits that are left, which only a layer's sigmas can count.
  return is_allowed(options, Finding{cause.cause, ""}) ||
         std::ranges::any_of(layers.causes, &Finding::allowed);
}

// Lost precision and local statistics can be allowed here. If either has made an end result differ,
// what follows is untested.
void allow_fault(StepJudgement& judgement, const JudgeOptions& options) {
  auto& fault = judgement.fault;
  if (!fault || !fault->cause) return;
  const bool is_intended = fault->verdict == Verdict::precision_loss
                               ? is_allowed(options, *fault->cause, judgement.layers)
                               : fault->cause->cause == Cause::local_statistics &&
                                     is_allowed(options, Cause::local_statistics);
  if (!is_intended) return;
  if (std::ranges::any_of(judgement.results, is_fault, &EndResult::verdict))
    judgement.gaps.emplace_back(gap::PartAtAllowed{*fault->cause});
  judgement.allowed_fault = std::exchange(fault, std::nullopt);
}

void allow_eager(StepJudgement& judgement, const JudgeOptions& options) {
  const auto is_eager = [](const gap::Any& each) {
    return std::holds_alternative<gap::RanEagerly>(each) ||
           std::holds_alternative<gap::PlainRunDiffers>(each);
  };
  if (std::ranges::any_of(options.allow, &Allowance::is_eager) &&
      std::erase_if(judgement.gaps, is_eager) > 0)
    judgement.remarks.emplace_back(remark::RanEagerly{});
}

// A limit may be far above what is wanted while the two sides are in fact much nearer. A fault of
// the wanted size would then not have passed either.
double sensitivity_of(const EndResult::Tested& tested, double wanted) {
  const bool is_near = kFaultPerDifference * tested.difference <= wanted;
  return is_near ? std::min(tested.limit, wanted) : tested.limit;
}

// A twin that came from a wide form is only as good as its kernel's own test. PyTorch's own
// kernels need not be tested more finely with a form than they are without one.
void add_formed_kernels(StepJudgement& judgement, double wanted) {
  remark::HeldToForms all{{}, 0};
  gap::WeakForms weak{{}, 0};
  for (const auto& [name, tested] : judgement.formed_kernels) {
    const double own = sensitivity_of(tested, wanted);
    if (std::ranges::count(all.kernels, name) == 0) all.kernels.push_back(name);
    const bool is_weak = own > wanted && !name.starts_with("aten::");
    if (is_weak && std::ranges::count(weak.kernels, name) == 0) weak.kernels.push_back(name);
    weak.sensitivity = all.sensitivity = std::max(all.sensitivity, own);
  }
  judgement.sensitivity = std::max(judgement.sensitivity, all.sensitivity);
  if (judgement.fault || all.kernels.empty()) return;
  if (!weak.kernels.empty()) judgement.gaps.emplace_back(std::move(weak));
  judgement.remarks.emplace_back(std::move(all));
}

void add_sensitivity(StepJudgement& judgement, double wanted) {
  gap::WeakTests weak{{}, 0, wanted};
  double sensitivity = 0;
  for (const EndResult& result : judgement.results) {
    if (!result.tested) continue;
    const double limit = sensitivity_of(*result.tested, wanted);
    sensitivity = std::max(sensitivity, limit);
    if (limit <= wanted || !is_pass(result.verdict)) continue;
    if (std::ranges::count(weak.names, result.name) == 0) weak.names.push_back(result.name);
    weak.sensitivity = std::max(weak.sensitivity, limit);
  }
  judgement.sensitivity = sensitivity > 0 ? sensitivity : HUGE_VAL;
  const bool all_agree = std::ranges::all_of(judgement.results, is_pass, &EndResult::verdict);
  if (!weak.names.empty() && all_agree && !judgement.fault)
    judgement.gaps.emplace_back(std::move(weak));
  add_formed_kernels(judgement, wanted);
}

void add_untested(StepJudgement& judgement) {
  if (!judgement.gaps.empty()) return;
  const auto is_partial = [](const Compared& each) { return each.compared < each.total; };
  if (judgement.has_empty_step) {
    judgement.gaps.emplace_back(gap::NothingCompared{});
  } else if (is_partial(judgement.gradients) || is_partial(judgement.updates)) {
    judgement.gaps.emplace_back(gap::OneSidedResults{});
  }
}

}  // namespace

Verdict verdict_of(const StepFault& fault) {
  return fault.cause ? verdict_of(fault.cause->cause) : Verdict::defect;
}

bool is_allowed(const JudgeOptions& options, Cause cause) {
  return is_allowed(options, Finding{cause, ""});
}

bool has_other_bits(const StepJudgement& judgement) {
  const auto differs = [](const auto& each) { return each.verdict != Verdict::identical; };
  return std::ranges::any_of(judgement.results, differs) || differs(judgement.layers);
}

void decide(StepJudgement& judgement, const JudgeOptions& options,
            std::optional<double> sensitivity) {
  allow_fault(judgement, options);
  allow_eager(judgement, options);
  add_untested(judgement);
  // To capture without twins is to accept what rounding hides.
  add_sensitivity(judgement,
                  sensitivity.value_or(judgement.has_twins ? kWantedSensitivity : HUGE_VAL));
  // A plain run's bits are compared with none.
  const bool bits_differ = has_other_bits(judgement) || !judgement.plain_runs.empty();
  Verdict& verdict = judgement.verdict;
  verdict = bits_differ || judgement.allowed_fault ? Verdict::rounding : Verdict::identical;
  if (!judgement.gaps.empty()) verdict = Verdict::inconclusive;
  if (judgement.fault) verdict = judgement.fault->verdict;
  // A layer's arithmetic can be wrong by too little for its gradients to show it.
  if (const auto own = fault_in_layers(judgement.layers);
      own && own->verdict > verdict &&
      (!judgement.fault || judgement.fault->verdict == Verdict::precision_loss)) {
    verdict = own->verdict;
    judgement.fault.reset();
    if (!judgement.layers.jump) judgement.faulty_layer = own->place;  // which lies before its layer
  }
}

}  // namespace shardiff
