// Holds each kernel that has a wide form to that form.
#include <algorithm>
#include <cmath>

#include "kernels.hpp"
#include "shardiff/numeric/sums.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

// One call's result, or those of all the calls on one line together.
class FormFit {
 public:
  explicit FormFit(FormCheck sums) : sums_(std::move(sums)) {}

  void add(const FormCheck& other) {
    for (const auto sum :
         {&FormCheck::magnitudes, &FormCheck::squares, &FormCheck::errors, &FormCheck::rounding,
          &FormCheck::excess, &FormCheck::scatter, &FormCheck::conditioning})
      sums_.*sum += other.*sum;
  }

  [[nodiscard]] const FormCheck& sums() const { return sums_; }
  [[nodiscard]] double slope() const {
    return sums_.magnitudes > 0 ? sums_.excess / sums_.magnitudes : 0;
  }
  [[nodiscard]] double difference() const { return relative(sums_.errors); }

  [[nodiscard]] double limit_on_slope() const {
    const double scatter = sums_.magnitudes > 0 ? std::sqrt(sums_.scatter) / sums_.magnitudes : 0;
    const double least = sums_.unit > kFp32Unit ? kCoarseKernelFactor : kFineKernelError;
    return std::max({least, kSigmasOfDraw * scatter,
                     sums_.truncates ? std::min(-kFaultPerDifference * slope(), kTruncation) : 0});
  }

  [[nodiscard]] bool has_factor() const { return std::abs(slope()) > limit_on_slope(); }

  [[nodiscard]] bool is_off() const {
    const double moved = kEndGrowth * std::sqrt(std::max(sums_.rounding, sums_.conditioning));
    const double share = std::max(2 * sums_.unit, kFineKernelError);
    return has_factor() ||
           std::sqrt(sums_.errors) > std::max(share * std::sqrt(sums_.squares), moved);
  }

  // Otherwise it may be arithmetic in fewer bits than its dtypes have.
  [[nodiscard]] bool is_clearly_wrong() const {
    return has_factor() || difference() > kLargestStepLimit;
  }

 private:
  [[nodiscard]] double relative(double squares) const {
    return squares > 0 ? std::sqrt(squares / std::max(sums_.squares, squares)) : 0;
  }

  FormCheck sums_;
};

std::vector<FormFit> fits_by_line(const StepGraph& graph) {
  std::vector<FormFit> fits;
  std::map<std::tuple<std::string, Index, bool, std::vector<Index>>, std::size_t> positions;
  for (const FormCheck& check : graph.form_checks) {
    const std::vector<Index>& stack = graph.stacks[check.stack];
    const std::vector<Index> line(stack.begin(), stack.begin() + (stack.empty() ? 0 : 1));
    const auto [entry, is_new] =
        positions.try_emplace({check.kernel, check.result, check.is_backward, line}, fits.size());
    if (is_new) {
      fits.emplace_back(check);
    } else {
      fits[entry->second].add(check);
    }
  }
  return fits;
}

std::optional<FormFit> first_misfit(const StepGraph& graph) {
  for (const FormCheck& check : graph.form_checks) {
    if (FormFit fit(check); fit.is_off()) return fit;
  }
  for (const FormFit& fit : fits_by_line(graph)) {
    if (fit.has_factor()) return fit;
  }
  return std::nullopt;
}

gap::OffForm gap_for(const StepGraph& graph, const FormFit& fit) {
  const auto frames = graph.frames_of(fit.sums().stack);
  return {fit.sums().kernel, fit.difference(),
          frames.empty() ? std::nullopt : std::optional(frames.front())};
}

StepFault fault_for(const StepGraph& graph, std::size_t side, const FormFit& fit) {
  const FormCheck& check = fit.sums();
  StepFault fault{
      check.call < 0 ? Place{Place::Kind::loss} : in_module(graph.calls[check.call].module),
      "",
      check.is_backward ? StepPass::backward : StepPass::forward,
      check.step + 1,
      {check.rank}};
  fault.side = side;
  fault.difference = fit.difference();
  fault.observation = seen::OffForm{check.kernel};
  if (check.call >= 0) fault.class_name = graph.calls[check.call].class_name;
  const double rest = std::sqrt(std::max(0.0, square(fit.difference()) - square(fit.slope())));
  if (fit.has_factor() && rest <= std::max(2 * check.unit, std::abs(fit.slope()) / kEndGrowth)) {
    fault.factor = 1 + fit.slope();
    fault.cause = {Cause::wrong_scale, Basis::recomputed,
                   why::Scaled{why::Scaled::What::kernel, 1 + fit.slope(), check.kernel}};
  }
  fault.source = {FaultSource::Kind::differs, check.kernel};
  fault.source->frames[side] = graph.frames_of(check.stack);
  return fault;
}

}  // namespace

std::optional<gap::OffForm> first_off_form(const std::array<const StepGraph*, 2>& sides) {
  for (const std::size_t side : {kCandidate, kReference}) {
    if (const auto fit = first_misfit(*sides[side])) return gap_for(*sides[side], *fit);
  }
  return std::nullopt;
}

std::optional<StepFault> judge_forms(const std::array<const StepGraph*, 2>& sides,
                                     StepJudgement& judgement) {
  const std::array misfits{first_misfit(*sides[0]), first_misfit(*sides[1])};
  for (const std::size_t side : {kCandidate, kReference}) {
    const auto& fit = misfits[side];
    if (!fit) continue;
    // If the other side's kernels compute what the twins do, it is not the form that is wrong.
    if (fit->is_clearly_wrong() && !misfits[1 - side] && judgement.gaps.empty())
      return fault_for(*sides[side], side, *fit);
    judgement.gaps.emplace_back(gap_for(*sides[side], *fit));
    return std::nullopt;
  }
  for (const StepGraph* graph : sides) {
    for (const FormFit& fit : fits_by_line(*graph)) {
      if (fit.sums().squares > 0)
        judgement.formed_kernels.push_back(
            {fit.sums().kernel, {fit.limit_on_slope(), std::abs(fit.slope())}});
    }
  }
  return std::nullopt;
}

}  // namespace shardiff
