#include <fmt/format.h>

#include <algorithm>

#include "accuracy.hpp"
#include "causes/causes.hpp"
#include "data.hpp"
#include "depth.hpp"
#include "end_results.hpp"
#include "evidence.hpp"
#include "first_fault.hpp"
#include "outputs.hpp"
#include "renumber.hpp"
#include "rounding.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

// Goes through the steps, and stops at the first that is wrong: later ones only inherit from it.
class StepJudge {
 public:
  StepJudge(const Steps& reference, const Steps& candidate,
            const std::function<bool(const std::string&)>& is_wanted)
      : is_wanted_(is_wanted),
        pieces_{PieceIndex(reference), PieceIndex(candidate)},
        starts_(compare_starts(reference, pieces_[0], pieces_[1], is_wanted)),
        matcher_(reference, candidate),
        standings_(matcher_),
        ends_(matcher_, pieces_[0], pieces_[1], starts_.shared) {}

  StepJudgement run() {
    const std::array counts{matcher_.reference.step_count(), matcher_.candidate.step_count()};
    judgement_.has_twins = matcher_.reference.has_twins && matcher_.candidate.has_twins;
    judge_starts();
    for (Index step = 0; step < std::ranges::min(counts) && (step == 0 || !has_ended_); ++step) {
      matcher_.match_step(step, ends_.parameter_noise());
      judge_step(step);
      judgement_.steps = step + 1;
    }
    if (counts[0] != counts[1])
      judgement_.missing.push_back(
          {fmt::format("The unsharded capture has {} and the sharded one {}",
                       counted(counts[0], "step"), counts[1]),
           "Capture the same number of optimizer steps on both sides."});
    finish();
    return std::move(judgement_);
  }

 private:
  [[nodiscard]] Scene scene(Index step) const {
    return {matcher_, standings_, pieces_, starts_.shared, step};
  }

  void report(const StepFault& fault) {
    if (judgement_.place && fault.verdict() <= judgement_.verdict) return;
    judgement_.verdict = std::max(judgement_.verdict, fault.verdict());
    judgement_.place = fault.place;
    if (fault.cause)
      judgement_.causes.insert(
          judgement_.causes.begin(),
          fault.cause->found_in(fault.side, fault.place.tensor, fault.place.module));
  }

  void judge_starts() {
    std::set<std::string> compared;
    for (const auto& parameter : starts_.shared) {
      if (!parameter.adds_up) continue;
      if (!parameter.is_buffer) compared.insert(parameter.first_name);
      judgement_.results.push_back(parameter.comparison.result);
      if (!parameter.comparison.fault) continue;
      report(*parameter.comparison.fault);
      has_ended_ = true;
    }
    judgement_.parameters = {std::ssize(compared), starts_.total};
  }

  // Results that differ for a reason that is known, or in doubt, get no verdict of their own.
  void add_results(const std::vector<EndComparison>& ends, Verdict if_wrong) {
    Strings non_finite;
    for (const auto& end : ends) {
      EndResult& result = judgement_.results.emplace_back(end.result);
      if (result.verdict == Verdict::inconclusive) non_finite.push_back(result.name);
      if (end.fault) result.verdict = if_wrong;
      if (!end.fault) judgement_.verdict = std::max(judgement_.verdict, result.verdict);
      // After a fault, the limit on an update follows the wrong gradients.
      if (!end.is_zero && !(has_ended_ && result.kind == "update"))
        judgement_.sensitivity = std::max(judgement_.sensitivity, result.limit);
    }
    if (!non_finite.empty())
      judgement_.missing.push_back(
          {fmt::format("Both sides have NaN or infinity in the {} of {}", ends.front().result.kind,
                       listed(non_finite, 3)),
           "Find the first step that gives NaN or infinity, and capture the one before."});
  }

  void count(EndPiece::Kind kind, Index step, const std::vector<EndComparison>& ends,
             Compared& coverage) const {
    std::set<std::string> compared;
    std::set<std::string> all;
    for (const auto& end : ends)
      compared.insert(pieces_[0].starts().at(end.result.name).front()->names.front());
    for (const auto& piece : matcher_.reference.ends) {
      if (piece.kind != kind || piece.step != step || piece.absent) continue;
      const std::string& name = matcher_.reference.ends[piece.start].names.front();
      if (is_wanted_(owner_of(name))) all.insert(name);
    }
    coverage.compared += std::ssize(compared);
    coverage.total += std::max(std::ssize(all), std::ssize(compared));
  }

  // The verdict of the end results that are wrong.
  Verdict explain(const std::vector<EndComparison>& ends, Index step) {
    if (has_ended_) return judgement_.verdict;
    has_ended_ = true;
    if (std::ranges::all_of(ends, &EndComparison::is_right_unclipped)) {
      report(clip_fault(scene(step)));
      return Verdict::defect;
    }
    Culprit culprit = find_first_fault(matcher_, standings_, ends, step);
    if (had_other_data(matcher_, step, culprit.call.value_or(kEveryCall))) {
      judgement_.missing.push_back(
          {fmt::format("The two runs were given other data in step {}", step + 1),
           "Give the ranks together exactly the reference's batch: check the sampler and seeds."});
      return Verdict::inconclusive;
    }
    // More data does not excuse a fault in the forward pass of the data that both sides had.
    if (const double ratio = culprit.call ? 1 : batch_ratio(matcher_, step);
        ratio >= kLargerBatch) {
      judgement_.missing.push_back(
          {fmt::format("In step {}, the ranks together were given {:.1f} times as much data as the "
                       "reference",
                       step + 1, ratio),
           "Divide each rank's batch size by the number of data-parallel ranks."});
      return Verdict::inconclusive;
    }
    if (culprit.doubt) {
      judgement_.missing.push_back(*culprit.doubt);
      return Verdict::inconclusive;
    }
    name_cause(scene(step), ends, culprit);
    report(culprit.fault);
    return Verdict::defect;
  }

  void judge_step(Index step) {
    using enum EndPiece::Kind;
    const auto is_unread = [&](const Steps& steps) {
      return std::ranges::count(steps.unread, step, &UnreadEnd::step) > 0;
    };
    const bool has_backward = pieces_[0].has(gradient, step) || pieces_[1].has(gradient, step) ||
                              is_unread(matcher_.reference) || is_unread(matcher_.candidate);
    auto ends = has_backward ? ends_.gradients(step)
                             : compare_outputs(matcher_, standings_, step, judgement_.missing);
    const bool is_wrong = std::ranges::any_of(ends, &EndComparison::is_wrong);
    if (step == 0) note_real_errors(ends);
    if (step == 0) first_ends_ = ends;
    add_results(ends, is_wrong ? explain(ends, step) : Verdict::defect);
    if (has_backward) count(gradient, step, ends, judgement_.gradients);
    if (!is_wrong && std::ranges::all_of(ends, &EndComparison::is_zero)) add_nothing_to_see(ends);

    if (pieces_[0].has(update, step) != pieces_[1].has(update, step)) {
      judgement_.missing.push_back(
          {fmt::format("In step {}, only the {} capture has an update", step + 1,
                       kSideNames[pieces_[0].has(update, step) ? 0 : 1]),
           "Capture the optimizer's step on both sides, or on neither."});
      has_ended_ = true;
    }
    const auto updates = ends_.updates(step);
    judge_updates(updates, step);
    count(update, step, updates, judgement_.updates);
    ends.insert(ends.end(), updates.begin(), updates.end());
    if (is_wrong || judgement_.place) return;
    if (const auto fault = find_inaccuracy(matcher_, standings_, ends, judgement_.notes)) {
      report(*fault);
      has_ended_ = has_ended_ || fault->verdict() > Verdict::precision_loss;
    }
  }

  void note_real_errors(const std::vector<EndComparison>& ends) {
    const auto note = [&](const std::string& module, double unsharded, double sharded) {
      auto& most = judgement_.real_errors[shown_name(module)];
      most = {std::max(most[0], unsharded), std::max(most[1], sharded)};
    };
    for (const auto& end : ends) note(owner_of(end.result.name), end.errors[0], end.errors[1]);
    for (Index number = 0; const auto& value : matcher_.reference.values) {
      const auto& errors = matcher_.match_of(number++).errors;
      note(matcher_.reference.module_of(value), errors[0].relative(), errors[1].relative());
    }
  }

  void add_nothing_to_see(const std::vector<EndComparison>& ends) {
    if (!ends.empty() && ends.front().result.kind == "gradient") {
      judgement_.missing.push_back(
          {"Every gradient is zero",
           "Check that some token counts in the loss, and that the gradients do not underflow."});
    } else if (!ends.empty() || judgement_.missing.empty()) {
      nothing_compared_ = true;
    }
  }

  // Noise hides a small effect, but not the setting that has it.
  void judge_settings(const std::vector<EndComparison>& updates, Index step) {
    const auto is_noisy = [](const EndComparison& end) {
      return !end.is_zero && end.result.limit > kLargestTwinNoise;
    };
    std::optional<StepFault> fault;
    if (step == 0 && std::ranges::any_of(first_ends_, is_noisy))
      fault = fault_in_epsilons(scene(step));
    if (!fault && std::ranges::any_of(updates, is_noisy))
      fault = fault_in_optimizers(scene(step), updates);
    if (fault) report(*fault);
    has_ended_ = fault.has_value();
  }

  void judge_updates(const std::vector<EndComparison>& updates, Index step) {
    if (has_ended_ || std::ranges::none_of(updates, &EndComparison::is_wrong)) {
      add_results(updates, std::max(judgement_.verdict, Verdict::inconclusive));
      if (!has_ended_) judge_settings(updates, step);
      return;
    }
    StepFault fault = update_fault(scene(step), updates);
    // With gradients that were not read, the fault may lie in those.
    if (judgement_.gradients.compared < judgement_.gradients.total) fault.cause.reset();
    report(fault);
    add_results(updates, Verdict::defect);
    has_ended_ = true;
  }

  void finish() {
    add_unpaired(starts_, judgement_);
    add_unread(matcher_, judgement_);
    add_outside(matcher_, judgement_);
    if (nothing_compared_ && judgement_.missing.empty())
      judgement_.missing.push_back(
          {"No gradient and no output with values other than zero was compared",
           "Run the model during the capture, and let `only` select a module with parameters."});
    const bool is_partial = judgement_.gradients.compared < judgement_.gradients.total ||
                            judgement_.updates.compared < judgement_.updates.total;
    if (is_partial && judgement_.missing.empty())
      judgement_.missing.push_back({"Some gradients or updates are in one capture only",
                                    "Capture the same passes and optimizer steps on both sides."});
    if (!judgement_.missing.empty())
      judgement_.verdict = std::max(judgement_.verdict, Verdict::inconclusive);
    if (judgement_.sensitivity == 0) judgement_.sensitivity = HUGE_VAL;
    judgement_.twins_agree = judgement_.has_twins && !has_ended_ && judgement_.missing.empty() &&
                             judgement_.sensitivity <= kLargestTwinNoise;
    judgement_.is_in_doubt = has_ended_ && !judgement_.place;
    judgement_.modules = module_coverage(matcher_, is_wanted_);
    add_lost_twins(matcher_, judgement_);
    add_near_ties(matcher_, judgement_);
    add_zero_starts(starts_, judgement_);
    auto& account = judgement_.rounding;
    if (judgement_.twins_agree && judgement_.verdict == Verdict::rounding && !first_ends_.empty())
      account = account_for_rounding(matcher_, standings_, first_ends_);
    const auto& place = judgement_.place;
    const std::string named = account ? account->first_different.value_or("") : "";
    judgement_.depth = depth_profile(matcher_, standings_, place ? place->step - 1 : 0,
                                     place ? place->tensor : named);
  }

  const std::function<bool(const std::string&)>& is_wanted_;
  std::array<PieceIndex, 2> pieces_;
  Starts starts_;
  Matcher matcher_;
  Standings standings_;
  EndJudge ends_;
  StepJudgement judgement_;
  std::vector<EndComparison> first_ends_;
  bool has_ended_ = false;  // whatever follows differs because of what has been found
  bool nothing_compared_ = false;
};

}  // namespace

StepJudgement judge_steps(const Steps& reference, Steps& candidate,
                          const std::function<bool(const std::string&)>& is_wanted) {
  renumber_modules(reference, candidate);
  return StepJudge(reference, candidate, is_wanted).run();
}

}  // namespace shardiff
