// The stages of the judge, in their order: align, bound the noise, compare, locate, name the cause.
#include <algorithm>
#include <utility>

#include "align/names.hpp"
#include "causes/hypotheses.hpp"
#include "compare/compare.hpp"
#include "compare/end_results.hpp"
#include "locate/locate.hpp"
#include "locate/slices.hpp"
#include "verdict.hpp"

namespace shardiff {
namespace {

bool is_noisy(const EndComparison& end) {
  return !end.is_zero && end.result.limit > kLargestTwinNoise;
}

// Goes through the steps, and stops at the first that is wrong: later ones only inherit from it.
class StepJudge {
 public:
  StepJudge(const StepGraph& reference, const StepGraph& candidate, StepOptions options)
      : options_(std::move(options)),
        pieces_{ShardIndex(reference), ShardIndex(candidate)},
        starts_(compare_starts(reference, pieces_[0], pieces_[1], options_.is_wanted)),
        matcher_(reference, candidate),
        statuses_(matcher_),
        ends_(matcher_, pieces_[0], pieces_[1], starts_.shared) {
    judgement_.has_twins = matcher_.has_twins();
    judgement_.layers = std::move(options_.layers);
    judgement_.gaps = {options_.missing.begin(), options_.missing.end()};
  }

  StepJudgement run() {
    const std::array counts{matcher_.reference.step_count(), matcher_.candidate.step_count()};
    judge_starts();
    for (Index step = 0; step < std::ranges::min(counts) && (step == 0 || !has_ended_); ++step) {
      matcher_.match_step(step, ends_.parameter_noise());
      judge_step(step);
      judgement_.steps = step + 1;
    }
    if (counts[0] != counts[1]) judgement_.gaps.emplace_back(gap::OtherStepCount{counts});
    add_coverage(matcher_, starts_, options_, judgement_);
    if (judgement_.sensitivity == 0) judgement_.sensitivity = HUGE_VAL;
    decide(judgement_, options_.judge);
    add_accounts();
    return std::move(judgement_);
  }

 private:
  [[nodiscard]] DiagnosisContext context_of(const Ends& ends, Index step) const {
    return {matcher_, statuses_, pieces_, starts_.shared, judgement_.layers, ends, step};
  }

  // Keeps the first of the worst faults. Returns this one's verdict.
  Verdict report(StepFault fault) {
    const Verdict verdict = fault.verdict = verdict_of(fault);
    if (!judgement_.fault || verdict > judgement_.fault->verdict)
      judgement_.fault = std::move(fault);
    return verdict;
  }

  Verdict diagnose(Culprit culprit, const Ends& ends, Index step) {
    const DiagnosisContext context = context_of(ends, step);
    const Mismatch* mismatch = culprit.mismatch();
    if (culprit.stage == Culprit::Stage::update ||
        (culprit.stage == Culprit::Stage::gradient && !culprit.partial_sum && mismatch != nullptr &&
         mismatch->partial_terms == 0))
      culprit.part_factor = narrow_down(context, culprit.end->result, culprit.fault);
    const Place place = culprit.fault.place;
    locate_operator(context, culprit);
    // With gradients that were not read, the fault may lie in those.
    if (culprit.stage != Culprit::Stage::update ||
        judgement_.gradients.compared == judgement_.gradients.total)
      name_cause(context, culprit);
    // A clip that only its cause has shown has operators of its own.
    if (culprit.fault.place.kind == Place::Kind::clip && place.kind != Place::Kind::clip)
      locate_operator(context, culprit);
    add_source(context, culprit);
    return report(std::move(culprit.fault));
  }

  void judge_starts() {
    std::set<std::string> compared;
    for (const auto& parameter : starts_.shared) {
      if (!parameter.adds_up) continue;
      if (!parameter.is_buffer) compared.insert(parameter.first_name);
      EndResult& result = judgement_.results.emplace_back(parameter.comparison.result);
      if (const auto& mismatch = parameter.comparison.mismatch) {
        result.verdict = diagnose({Culprit::Stage::start, mismatch->fault}, {}, 0);
        has_ended_ = true;
      }
    }
    judgement_.parameters = {std::ssize(compared), starts_.total};
  }

  // Results that differ for a reason that is known, or in doubt, get no verdict of their own.
  void add_results(const Ends& ends, Verdict if_wrong) {
    Strings non_finite;
    for (const auto& end : ends) {
      EndResult& result = judgement_.results.emplace_back(end.result);
      if (result.verdict == Verdict::inconclusive) non_finite.push_back(result.name);
      if (end.is_wrong()) result.verdict = if_wrong;
      // After a fault, the limit on an update follows the wrong gradients.
      if (!end.is_zero && !(has_ended_ && result.kind == ResultKind::update))
        judgement_.sensitivity = std::max(judgement_.sensitivity, result.limit);
    }
    if (!non_finite.empty())
      judgement_.gaps.emplace_back(gap::NonFinite{ends.front().result.kind, non_finite});
  }

  void count(ShardSummary::Kind kind, Index step, const Ends& ends, Compared& coverage) const {
    std::set<std::string> compared;
    std::set<std::string> all;
    for (const auto& end : ends)
      compared.insert(pieces_[0].starts().at(end.result.name).front()->names.front());
    for (const auto& piece : matcher_.reference.ends) {
      if (piece.kind != kind || piece.step != step || piece.absent) continue;
      const std::string& name = matcher_.reference.ends[piece.start].names.front();
      if (options_.is_wanted(owner_of(name))) all.insert(name);
    }
    coverage.compared += std::ssize(compared);
    coverage.total += std::max(std::ssize(all), std::ssize(compared));
  }

  [[nodiscard]] Verdict verdict_so_far() const {
    return judgement_.fault ? judgement_.fault->verdict : Verdict::inconclusive;
  }

  // Why a difference may prove nothing.
  [[nodiscard]] std::optional<gap::Any> doubt_about(const Culprit& culprit, Index step) const {
    if (had_other_data(matcher_, step, culprit.call.value_or(kEveryCall)))
      return gap::OtherData{step + 1};
    // More data does not excuse a fault in the forward pass of the data that both sides had.
    const double ratio = culprit.call ? 1 : batch_ratio(matcher_, step);
    return ratio >= kLargerBatch ? gap::MoreData{step + 1, ratio} : culprit.doubt;
  }

  // The verdict of the gradients or outputs that are wrong.
  Verdict explain(const Ends& ends, Index step) {
    if (std::exchange(has_ended_, true)) return verdict_so_far();
    if (std::ranges::all_of(ends, &EndComparison::is_right_unclipped)) {
      const auto* first = &*std::ranges::find_if(ends, &EndComparison::is_wrong);
      return diagnose({Culprit::Stage::clip, clip_fault(context_of(ends, step)), {}, first}, ends,
                      step);
    }
    Culprit culprit = find_first_fault(statuses_, ends, step);
    const auto doubt = doubt_about(culprit, step);
    if (!doubt) return diagnose(std::move(culprit), ends, step);
    judgement_.gaps.push_back(*doubt);
    clear_operand_faults(judgement_.layers);
    return Verdict::inconclusive;
  }

  void judge_step(Index step) {
    using enum ShardSummary::Kind;
    const auto is_unread = [&](const StepGraph& graph) {
      return std::ranges::count(graph.unread, step, &UnreadEnd::step) > 0;
    };
    const bool has_backward = pieces_[0].has(gradient, step) || pieces_[1].has(gradient, step) ||
                              is_unread(matcher_.reference) || is_unread(matcher_.candidate);
    Ends ends =
        has_backward ? ends_.gradients(step) : compare_outputs(statuses_, step, judgement_.gaps);
    const bool is_wrong = std::ranges::any_of(ends, &EndComparison::is_wrong);
    if (step == 0) {
      first_ends_ = ends;
      const Strings others = clear_right_layers(matcher_, ends, judgement_.layers);
      if (!others.empty()) judgement_.remarks.emplace_back(remark::OtherFormulas{others});
    }
    add_results(ends, is_wrong ? explain(ends, step) : Verdict::defect);
    if (has_backward) count(gradient, step, ends, judgement_.gradients);
    if (!is_wrong && std::ranges::all_of(ends, &EndComparison::is_zero)) {
      if (has_backward && !ends.empty()) judgement_.gaps.emplace_back(gap::ZeroGradients{});
      judgement_.has_empty_step = true;
    }
    if (pieces_[0].has(update, step) != pieces_[1].has(update, step)) {
      judgement_.gaps.emplace_back(
          gap::OneSidedUpdate{step + 1, pieces_[0].has(update, step) ? kReference : kCandidate});
      has_ended_ = true;
    }
    const Ends updates = ends_.updates(step);
    judge_updates(updates, step);
    count(update, step, updates, judgement_.updates);
    ends.insert(ends.end(), updates.begin(), updates.end());
    if (is_wrong || judgement_.fault) return;
    if (auto culprit = find_inaccuracy(statuses_, ends, judgement_.remarks))
      has_ended_ =
          diagnose(std::move(*culprit), ends, step) > Verdict::precision_loss || has_ended_;
  }

  // Noise hides a small effect, but not the setting that has it.
  void judge_settings(const Ends& updates, Index step) {
    std::optional<StepFault> fault;
    if (step == 0 && std::ranges::any_of(first_ends_, is_noisy))
      fault = fault_in_epsilons(context_of(updates, step));
    if (!fault && std::ranges::any_of(updates, is_noisy))
      fault = fault_in_optimizers(context_of(updates, step));
    if (fault) {
      const bool is_update = fault->pass == StepPass::update;
      Culprit culprit{is_update ? Culprit::Stage::update : Culprit::Stage::forward, *fault};
      add_source(context_of(updates, step), culprit);
      report(std::move(culprit.fault));
    }
    has_ended_ = fault.has_value();
  }

  void judge_updates(const Ends& updates, Index step) {
    const auto first = std::ranges::find_if(updates, &EndComparison::is_wrong);
    if (has_ended_ || first == updates.end()) {
      add_results(updates, verdict_so_far());
      if (!has_ended_) judge_settings(updates, step);
      return;
    }
    StepFault fault = first->mismatch.value_or(Mismatch{}).fault;
    fault.place = {Place::Kind::optimizer};
    fault.factor.reset();
    fault.observation = seen::WrongUpdates{std::ranges::count_if(updates, &EndComparison::is_wrong),
                                           std::ssize(updates)};
    add_results(updates, diagnose({Culprit::Stage::update, fault, {}, &*first}, updates, step));
    has_ended_ = true;
  }

  // What explains a verdict, and has no part in it.
  void add_accounts() {
    add_zero_starts(starts_, judgement_);
    auto& account = judgement_.rounding;
    const bool twins_agree = judgement_.has_twins && judgement_.sensitivity <= kLargestTwinNoise;
    if (twins_agree && judgement_.verdict == Verdict::rounding && !judgement_.allowed_fault)
      account = account_for_rounding(statuses_, first_ends_);
    const auto& fault = judgement_.fault;
    const std::string named = account ? account->first_different.value_or("") : "";
    judgement_.depth =
        depth_profile(statuses_, fault ? fault->step - 1 : 0, fault ? fault->tensor : named);
  }

  StepOptions options_;
  std::array<ShardIndex, 2> pieces_;
  Starts starts_;
  Matcher matcher_;
  MatchStatuses statuses_;
  EndJudge ends_;
  StepJudgement judgement_;
  Ends first_ends_;
  bool has_ended_ = false;  // whatever follows differs because of what has been found
};

}  // namespace

StepJudgement judge_steps(const StepGraph& reference, StepGraph& candidate, StepOptions options) {
  renumber_modules(reference, candidate);
  return StepJudge(reference, candidate, std::move(options)).run();
}

}  // namespace shardiff
