// The rule for passing. Nothing else gives a step its verdict.
//
// A step passes if no fault was found, no evidence is missing, and every end result that either
// side has was compared, of which in each step at least one is not zero.
#include "verdict.hpp"

#include <algorithm>
#include <utility>

#include "compare/compare.hpp"

namespace shardiff {
namespace {

bool is_allowed(const JudgeOptions& options, const StepCause& cause, const Judgement& layers) {
  // --allow tf32 asks for the bits that are left, which only a layer's sigmas can count.
  return is_allowed(options, Finding{cause.cause, ""}) ||
         std::ranges::any_of(layers.causes, &Finding::allowed);
}

// Only lost precision can be allowed. If it has made an end result differ, what follows is
// untested.
void allow_lost_precision(StepJudgement& judgement, const JudgeOptions& options) {
  auto& fault = judgement.fault;
  if (!fault || !fault->cause || fault->verdict != Verdict::precision_loss ||
      !is_allowed(options, *fault->cause, judgement.layers))
    return;
  if (std::ranges::any_of(judgement.results, is_fault, &EndResult::verdict))
    judgement.gaps.emplace_back(gap::PartAtAllowed{*fault->cause});
  judgement.allowed_fault = std::exchange(fault, std::nullopt);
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

void decide(StepJudgement& judgement, const JudgeOptions& options) {
  allow_lost_precision(judgement, options);
  add_untested(judgement);
  const auto differs = [](const auto& each) { return each.verdict != Verdict::identical; };
  const bool bits_differ =
      std::ranges::any_of(judgement.results, differs) || differs(judgement.layers);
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
