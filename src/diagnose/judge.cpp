#include <fmt/format.h>

#include <algorithm>

#include "shardiff/diagnose/jump.hpp"
#include "shardiff/diagnose/stage_judge.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/progress.hpp"

namespace shardiff {
namespace {

// Forward through the stages, backward through them in reverse, and then the update.
void put_in_execution_order(Judgement& judgement) {
  std::map<std::string, Index> position;
  for (const auto& stage : judgement.stages) position.emplace(stage.name, std::ssize(position));
  std::ranges::stable_sort(judgement.tensors, {}, [&](const TensorJudgement& tensor) {
    const bool reversed = tensor.phase == Phase::backward && !tensor.stage.ends_with("average");
    return std::pair(tensor.phase, position.at(tensor.stage) * (reversed ? -1 : 1));
  });
  std::map<std::string, Index> order;
  for (const auto& tensor : judgement.tensors) order.emplace(tensor.name, std::ssize(order));
  std::ranges::stable_sort(judgement.causes, {}, [&](const ReportedCause& cause) {
    return std::pair(!is_fault(verdict_of(cause.finding.cause)) || cause.allowed,
                     order[cause.tensors.front()]);
  });
}

// Nothing is judged on an activation whose replicas disagree, so that cannot pass as inherited
// unless an earlier fault answers for it.
void blame_first_disagreement(Judgement& judgement) {
  for (auto& tensor : judgement.tensors) {
    if (is_fault(tensor.verdict)) return;
    if (!tensor.disagreement) continue;
    tensor.verdict = Verdict::defect;
    tensor.inherited = false;
    judgement.causes.insert(judgement.causes.begin(),
                            {*tensor.disagreement, "sharded", {tensor.name}, tensor.stage});
    return;
  }
}

void summarise_stages(Judgement& judgement) {
  for (const auto& tensor : judgement.tensors) {
    StageSummary& stage = *std::ranges::find(judgement.stages, tensor.stage, &StageSummary::name);
    stage.verdict = std::max(stage.verdict, tensor.verdict);
    judgement.verdict = std::max(judgement.verdict, tensor.verdict);
    if (tensor.phase != Phase::backward) {
      double& size = tensor.is_result ? stage.output_difference : stage.input_difference;
      size = std::max(size, tensor.relative_difference);
      stage.inherited = stage.inherited || (tensor.inherited && !tensor.is_result);
    }
    if (!judgement.first_different && tensor.verdict != Verdict::identical &&
        tensor.difference.different > 0)
      judgement.first_different = tensor.stage;
    if (!judgement.first_faulty && is_fault(tensor.verdict)) judgement.first_faulty = tensor.stage;
  }
}

void note_weak_passes(Judgement& judgement) {
  constexpr double kWeak = 0.05;
  Index unjudged = 0;
  const TensorJudgement* weakest = nullptr;
  double hidden = kWeak;
  for (const auto& tensor : judgement.tensors) {
    for (const auto& side : {tensor.unsharded, tensor.sharded}) {
      if (!side) continue;
      unjudged = std::max(unjudged, side->score.unjudged);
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
  if (unjudged > 0) {
    judgement.notes.push_back(
        fmt::format("Up to {} of a tensor could not be judged: the operands hold NaN or infinity, "
                    "or a row has no variance and no epsilon.",
                    counted(unjudged, "element")));
  }
}

}  // namespace

void report_cause(std::vector<ReportedCause>& causes, ReportedCause cause) {
  // Each stage answers for its own faults. One entry is enough for each kind of rounding.
  const auto same = std::ranges::find_if(causes, [&](const ReportedCause& other) {
    return other.finding.cause == cause.finding.cause &&
           (other.stage == cause.stage || !is_fault(verdict_of(cause.finding.cause)));
  });
  if (same == causes.end()) {
    causes.push_back(std::move(cause));
    return;
  }
  if (same->side != cause.side) same->side = "both";
  const std::string& tensor = cause.tensors.front();
  if (tensor != same->tensors.front() && same->further.insert(tensor).second)
    same->tensors.push_back(tensor);
}

Tolerance tolerance_in_force(const JudgeOptions& options, DType a, DType b) {
  const Tolerance usual = default_tolerance(a, b);
  return {options.rtol.value_or(usual.rtol), options.atol.value_or(usual.atol)};
}

Judgement judge(const Evidence& evidence, const JudgeOptions& options, bool with_maps) {
  Judgement judgement;
  const Progress progress;
  for (Index done = 0; const auto& stage : evidence.stages) {
    progress.update("judging step", ++done, std::ssize(evidence.stages));
    if (judge_stage(evidence, stage, options, with_maps, judgement))
      judgement.stages.push_back({stage.name, std::string(stage.formula->name)});
  }
  if (std::ranges::none_of(judgement.tensors, &TensorJudgement::is_result)) {
    throw InputError(
        "no result is in both the unsharded file and a rank's. Map names with --name output=NAME");
  }
  put_in_execution_order(judgement);
  blame_first_disagreement(judgement);
  summarise_stages(judgement);
  if (evidence.captured) find_jump(judgement);
  note_weak_passes(judgement);
  if (options.sample > 0) {
    judgement.notes.push_back(
        fmt::format("Errors in sigmas cover random tiles with about {} elements of each tensor. "
                    "The bitwise and tolerance diffs cover all.",
                    options.sample));
  }
  return judgement;
}

}  // namespace shardiff
