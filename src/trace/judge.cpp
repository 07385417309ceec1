// The stages of the judge, in their order: align, bound the noise, compare, locate, name the cause.
#include <algorithm>
#include <utility>

#include "align/implementations.hpp"
#include "align/names.hpp"
#include "causes/hypotheses.hpp"
#include "compare/compare.hpp"
#include "compare/end_results.hpp"
#include "compare/kernels.hpp"
#include "compare/logits.hpp"
#include "compare/proofs.hpp"
#include "compare/untested.hpp"
#include "locate/locate.hpp"
#include "locate/slices.hpp"
#include "verdict.hpp"

namespace shardiff {
namespace {

bool is_noisy(const EndComparison& end) {
  return !end.is_zero && end.limit_on_values > kLargestTwinNoise;
}

// Those in attention rest on a sample, but on which keys are seen, and noise changes none of that.
bool is_beyond_noise(const StepCause& found) {
  return found.basis == Basis::recomputed || found.cause == Cause::wrong_mask ||
         found.cause == Cause::head_mapping || found.cause == Cause::wrong_positions;
}

bool any_is_wrong(const Ends& ends) { return std::ranges::any_of(ends, &EndComparison::is_wrong); }

void append(Ends& ends, const Ends& more) { ends.insert(ends.end(), more.begin(), more.end()); }

// Sets the fault, or else the allowed one. The first stays.
void add_proof(std::optional<StepFault> found, const JudgeOptions& options,
               StepJudgement& judgement) {
  if (!found || !found->cause) return;
  auto& kept = is_allowed(options, found->cause->cause) ? judgement.allowed_fault : judgement.fault;
  if (!kept) kept = std::move(found);
}

void add_proofs_of_one_run(const StepGraph& graph, const JudgeOptions& options,
                           StepJudgement& judgement) {
  add_proof(first_race(graph, kCandidate), options, judgement);
  auto duplicates = duplicate_samples(graph);
  // Ranks with the same samples are no replicas that must share their masks.
  add_proof(duplicates ? std::move(duplicates) : other_masks(graph), options, judgement);
}

// Goes through the steps, and stops at the first that is wrong: later ones only inherit from it.
class StepJudge {
 public:
  StepJudge(const StepGraph& reference, const StepGraph& candidate, StepOptions options,
            Alignment alignment)
      : options_(std::move(options)),
        pieces_{ShardIndex(reference), ShardIndex(candidate)},
        starts_(compare_starts(reference, pieces_[0], pieces_[1], options_.is_wanted)),
        matcher_(reference, candidate),
        statuses_(matcher_),
        ends_(matcher_, pieces_[0], pieces_[1], starts_.shared) {
    judgement_.has_twins = matcher_.has_twins();
    judgement_.layers = std::move(options_.layers);
    judgement_.gaps = {options_.missing.begin(), options_.missing.end()};
    judgement_.mapping = std::move(alignment.mapping);
    judgement_.tokens = alignment.tokens;
    if (alignment.trainer) judgement_.remarks.emplace_back(remark::OnlyForward{*alignment.trainer});
  }

  StepJudgement run() {
    const std::array counts{matcher_.reference.step_count(), matcher_.candidate.step_count()};
    add_proofs_of_one_run(matcher_.candidate, options_.judge, judgement_);
    add_proof(first_race(matcher_.reference, kReference), options_.judge, judgement_);
    add_proof(duplicate_noise(matcher_.reference), options_.judge, judgement_);
    add_proof(other_dropout_rate(matcher_), options_.judge, judgement_);
    if (matcher_.reference.launch.has_same_masks || has_same_masks(matcher_.candidate))
      judgement_.remarks.emplace_back(remark::SameMasks{});
    has_ended_ = judgement_.fault.has_value();
    judge_starts();
    for (Index step = 0; step < std::ranges::min(counts) && (step == 0 || !has_ended_); ++step) {
      matcher_.match_step(step, ends_.parameter_noise());
      judge_step(step);
      judgement_.steps = step + 1;
    }
    // Two runs that each went on until they had enough may differ by a step.
    if (counts[0] != counts[1] &&
        !(matcher_.reference.is_open_ended && matcher_.candidate.is_open_ended))
      judgement_.gaps.emplace_back(gap::OtherStepCount{counts});
    if (!judgement_.fault) judge_the_rest();
    if (!judgement_.fault) judge_kernels();
    if (!has_ended_ && !judgement_.fault && !has_trained(0)) judge_logits();
    add_coverage(matcher_, starts_, options_, judgement_);
    decide(judgement_, options_.judge, options_.sensitivity);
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

  [[nodiscard]] StepFault diagnosed(Culprit culprit, const Ends& ends, Index step) const {
    const DiagnosisContext context = context_of(ends, step);
    const Mismatch* mismatch = culprit.mismatch();
    if (culprit.stage == Culprit::Stage::update ||
        (culprit.stage == Culprit::Stage::gradient && !culprit.partial_sum && mismatch != nullptr &&
         mismatch->partial_terms == 0))
      culprit.part_factor = narrow_down(context, *culprit.end, culprit.fault);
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
    return std::move(culprit.fault);
  }

  Verdict diagnose(Culprit culprit, const Ends& ends, Index step) {
    return report(diagnosed(std::move(culprit), ends, step));
  }

  void judge_starts() {
    const auto doubt = doubt_about_starts(matcher_, starts_);
    if (doubt) judgement_.gaps.push_back(*doubt);
    std::set<std::string> compared;
    for (const auto& parameter : starts_.shared) {
      if (!parameter.adds_up || (parameter.may_follow_batch && parameter.comparison.is_wrong()))
        continue;
      if (!parameter.is_buffer) compared.insert(parameter.first_name);
      EndResult& result = judgement_.results.emplace_back(parameter.comparison.result);
      if (const auto& mismatch = parameter.comparison.mismatch) {
        result.verdict = !doubt ? diagnose({Culprit::Stage::start, mismatch->fault}, {}, 0)
                                : Verdict::inconclusive;
        has_ended_ = true;
      }
    }
    judgement_.parameters = {std::ssize(compared), starts_.total};
  }

  // Results that differ for a reason that is known, or in doubt, get no verdict of their own.
  void add_results(const Ends& ends, Verdict if_wrong) {
    const bool same_bits =
        std::ranges::all_of(ends, [](const auto& end) { return end.is_zero || end.shown_by_bits; });
    Strings non_finite;
    for (const auto& end : ends) {
      EndResult& result = judgement_.results.emplace_back(end.result);
      if (result.verdict == Verdict::inconclusive) non_finite.push_back(result.name);
      if (end.is_wrong()) result.verdict = if_wrong;
      // After a fault, the limit on an update follows the wrong gradients.
      if (has_ended_ && result.kind == ResultKind::update) result.tested.reset();
      if (auto& tested = result.tested; tested && same_bits && end.shown_by_bits)
        tested->difference = std::min(tested->difference, *end.shown_by_bits / kFaultPerDifference);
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
      const bool is_left_over = kind == ShardSummary::Kind::gradient && ends_.is_left_over(name);
      if (options_.is_wanted(owner_of(name)) && !is_left_over) all.insert(name);
    }
    coverage.compared += std::ssize(compared);
    coverage.total += std::max(std::ssize(all), std::ssize(compared));
  }

  [[nodiscard]] Verdict verdict_so_far() const {
    return judgement_.fault ? judgement_.fault->verdict : Verdict::inconclusive;
  }

  // Why a difference may prove nothing.
  [[nodiscard]] std::optional<gap::Any> doubt_about(const Culprit& culprit, Index step) const {
    if (const auto input = other_data(matcher_, step, culprit.call.value_or(kEveryCall)))
      return gap::OtherData{step + 1, *input};
    if (auto kernel = first_off_form({&matcher_.reference, &matcher_.candidate})) return kernel;
    for (const PairedWeights& each : judgement_.mapping) {
      if (!culprit.value && culprit.end != nullptr && culprit.end->result.name == each.name &&
          std::ranges::count(each.how, PairedWeights::How::in_order) > 0)
        return gap::PairedInOrder{each.name};
    }
    // More data does not excuse a fault in the forward pass of the data that both sides had.
    const double ratio = culprit.call ? 1 : batch_ratio(matcher_, step);
    return ratio >= kLargerBatch ? gap::MoreData{step + 1, ratio} : culprit.doubt;
  }

  Verdict give_up(gap::Any doubt) {
    judgement_.gaps.push_back(std::move(doubt));
    clear_operand_faults(judgement_.layers);
    return Verdict::inconclusive;
  }

  // A difference that has no cause and no pattern may be noise that its limit did not foresee.
  Verdict report_unless_noise(const Culprit& culprit, const Ends& ends, Index step) {
    StepFault fault = diagnosed(culprit, ends, step);
    const bool is_explained = culprit.has_pattern || (fault.cause && is_beyond_noise(*fault.cause));
    const auto doubt = noise_doubt(matcher_, ends, fault, is_explained);
    return doubt ? give_up(*doubt) : report(std::move(fault));
  }

  // The verdict of the results that are wrong.
  Verdict explain(const Ends& ends, Index step) {
    if (std::exchange(has_ended_, true)) return verdict_so_far();
    const EndComparison& first = *std::ranges::find_if(ends, &EndComparison::is_wrong);
    if (std::ranges::all_of(ends, &EndComparison::is_right_unclipped))
      return diagnose({Culprit::Stage::clip, clip_fault(context_of(ends, step)), {}, &first}, ends,
                      step);
    const Culprit culprit =
        first.result.kind >= ResultKind::loss
            ? Culprit{Culprit::Stage::result, first.mismatch.value_or(Mismatch{}).fault, {}, &first}
            : find_first_fault(statuses_, ends, step);
    if (const auto doubt = doubt_about(culprit, step)) {
      const auto* data = std::get_if<gap::OtherData>(&*doubt);
      if (data == nullptr || !must_have_same_data(matcher_)) return give_up(*doubt);
      StepFault fault = culprit.fault;
      fault.cause = {Cause::inputs_differ, Basis::recomputed, why::OtherInput{data->input}};
      return report(std::move(fault));
    }
    for (const SharedParameter& buffer : starts_.shared) {
      const Place& place = culprit.fault.place;
      const auto& mismatch = buffer.comparison.mismatch;
      if (!mismatch) continue;
      if (buffer.may_follow_batch && culprit.stage == Culprit::Stage::forward &&
          place == in_module(owner_of(buffer.name)))
        return diagnose({Culprit::Stage::start, mismatch->fault}, {}, 0);
    }
    return report_unless_noise(culprit, ends, step);
  }

  void judge_results(const Ends& ends, Index step) {
    add_results(ends, any_is_wrong(ends) ? explain(ends, step) : Verdict::defect);
  }

  [[nodiscard]] bool has_trained(Index step) const {
    return std::ranges::any_of(std::array{kReference, kCandidate}, [&](std::size_t side) {
      return pieces_[side].has(ShardSummary::Kind::gradient, step) ||
             std::ranges::count(matcher_.side(side).unread, step, &UnreadEnd::step) > 0;
    });
  }

  // With gradients that agree, the values that the step hands to its caller.
  [[nodiscard]] Ends judge_returned(const Ends& gradients, Index step) {
    if (has_ended_ || !options_.is_wanted("")) return {};
    Ends ends = compare_outputs(statuses_, step, true, judgement_);
    judge_results(ends, step);
    double limit = kTwinLimit;
    for (const EndComparison& end : gradients)
      limit = std::max(limit, end.is_zero ? 0 : end.limit_on_values);
    if (!has_ended_) judge_results(compare_losses(statuses_, step, limit), step);
    return ends;
  }

  void judge_step(Index step) {
    using enum ShardSummary::Kind;
    const bool trains = has_trained(step);
    const Ends first = trains ? ends_.gradients(step, judgement_.gaps)
                              : compare_outputs(statuses_, step, false, judgement_);
    if (step == 0) judge_layers(first);
    judge_results(first, step);
    if (trains) count(gradient, step, first, judgement_.gradients);
    if (!any_is_wrong(first) && std::ranges::all_of(first, &EndComparison::is_zero)) {
      if (trains && !first.empty()) judgement_.gaps.emplace_back(gap::ZeroGradients{});
      judgement_.has_empty_step = true;
    }
    Ends all = first;
    if (trains) append(all, judge_returned(first, step));
    if (pieces_[0].has(update, step) != pieces_[1].has(update, step)) {
      judgement_.gaps.emplace_back(
          gap::OneSidedUpdate{step + 1, pieces_[0].has(update, step) ? kReference : kCandidate});
      has_ended_ = true;
    }
    const Ends updates = ends_.updates(step);
    judge_updates(updates, step);
    count(update, step, updates, judgement_.updates);
    if (trains) tested_.add_step(context_of(first, step), updates);
    append(all, updates);
    const Ends states =
        has_ended_ ? Ends{} : compare_states(statuses_, pieces_, ends_, step, options_, judgement_);
    judge_results(states, step);
    append(all, states);
    if (!any_is_wrong(all) && !judgement_.fault) judge_real_values(all, step);
  }

  void judge_layers(const Ends& ends) {
    first_ends_ = ends;
    const Strings others = clear_right_layers(matcher_, ends, judgement_.layers);
    if (!others.empty()) judgement_.remarks.emplace_back(remark::OtherFormulas{others});
    if (matcher_.candidate.has_event(StepEvent::Kind::overflow_check, 0))
      clear_overflows(judgement_.layers);
    if (has_ended_ && !judgement_.fault) clear_operand_faults(judgement_.layers);
  }

  void judge_real_values(const Ends& ends, Index step) {
    if (was_skipped(matcher_, ends, step)) {
      judgement_.gaps.emplace_back(gap::SkippedStep{step + 1});
    } else if (auto culprit = find_inaccuracy(statuses_, ends, judgement_.remarks)) {
      has_ended_ =
          diagnose(std::move(*culprit), ends, step) > Verdict::precision_loss || has_ended_;
    }
  }

  // No value has shown a fault. The graph may still, and it says what went untested.
  void judge_the_rest() {
    const DiagnosisContext context = context_of(first_ends_, 0);
    std::optional<StepFault> fault = rounded_integers(matcher_);
    Replicas replicas;
    for (const SharedParameter& parameter : starts_.shared) {
      if (parameter.is_buffer || !parameter.adds_up) continue;
      replicas.emplace_back(parameter.name, parameter.candidate);
      if (!fault && !has_ended_ && !tested_.has_run_changed(parameter.name))
        fault = repeated_zero_bias(context, parameter);
    }
    if (!fault && !has_ended_) fault = fault_in_idle_clip(context, judgement_.remarks);
    if (has_ended_) {
      add_obstacles(matcher_, judgement_.steps - 1, judgement_.gaps);
      if (auto own = fault_in_replicas(matcher_.candidate, pieces_[kCandidate], replicas))
        fault = std::move(own);
    }
    if (fault) report(std::move(*fault));
    clear_partial_sums(judgement_.gaps, judgement_.layers);
    if (!judgement_.has_empty_step) tested_.add_gaps(context, judgement_);
  }

  // A reference stands for its source. Its compiled code needs a test only if it alone has any.
  void judge_kernels() {
    const auto& options = options_.judge;
    if (!has_ended_) {
      if (auto fault = judge_forms({&matcher_.reference, &matcher_.candidate}, judgement_))
        report(std::move(*fault));
    }
    add_proof(judge_plain_run(matcher_.candidate, kCandidate, true, judgement_), options,
              judgement_);
    const bool is_alone = !has_compiled_code(matcher_.candidate);
    add_proof(judge_plain_run(matcher_.reference, kReference, is_alone, judgement_), options,
              judgement_);
  }

  void judge_logits() {
    const auto pairs = paired_logits(matcher_);
    if (auto fault = judge_distributions(matcher_, pairs, judgement_)) {
      report(std::move(*fault));
    } else {
      judgement_.log_probabilities = log_probability_gap(matcher_, pairs);
    }
  }

  // Noise hides a small effect, and a first step hides Adam's betas. Neither hides the setting.
  void judge_settings(const Ends& updates, Index step) {
    std::optional<StepFault> fault;
    if (step == 0 && std::ranges::any_of(first_ends_, is_noisy))
      fault = fault_in_epsilons(context_of(updates, step));
    if (!fault) fault = fault_in_optimizers(context_of(updates, step));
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
    auto& account = judgement_.rounding;
    const bool twins_agree =
        judgement_.has_twins && std::ranges::none_of(first_ends_, [](const auto& end) {
          return !end.is_zero && end.result.limit > kLargestTwinNoise;
        });
    const bool bits_differ = judgement_.verdict == Verdict::rounding && has_other_bits(judgement_);
    if (twins_agree && bits_differ && !judgement_.allowed_fault)
      account = account_for_rounding(statuses_, first_ends_);
    if (bits_differ && matcher_.reference.launch.is_repeated)
      judgement_.parting = first_parting(matcher_.reference, matcher_.candidate);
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
  TestedSoFar tested_;
  bool has_ended_ = false;  // whatever follows differs because of what has been found
};

}  // namespace

std::optional<StepJudgement> judge_alone(const StepGraph& graph, const JudgeOptions& options) {
  StepJudgement judgement{.has_twins = graph.has_twins, .steps = graph.step_count()};
  add_proofs_of_one_run(graph, options, judgement);
  const ShardIndex index(graph);
  if (!judgement.fault)
    judgement.fault = fault_in_replicas(graph, index, replicas_in(graph, index));
  add_proof(judge_plain_run(graph, kCandidate, false, judgement), options, judgement);
  if (!judgement.fault) return std::nullopt;
  decide(judgement, options);
  return judgement;
}

StepJudgement judge_steps(StepGraph& reference, StepGraph& candidate, StepOptions options) {
  renumber_modules(reference, candidate);
  Alignment alignment = align_implementations(reference, candidate);
  if (alignment.has_other_modules) options.layers = {};  // which were paired by their names
  return StepJudge(reference, candidate, std::move(options), std::move(alignment)).run();
}

}  // namespace shardiff
