#include "local_layers.hpp"

#include <algorithm>
#include <cmath>

#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

using Sides = std::array<std::optional<Diagnosis>, 2>;

// What one rank's operands determine. A layer that holds a part of its weight has each result
// whole, or as a term of a sum that it may have reduced already.
Evidence own_results(const Capture& capture, std::size_t rank, const TensorMap& wholes,
                     LayerList list) {
  Evidence evidence{
      .full = capture.ranks[rank], .chain = Chain::inputs_checked, .skips_misfits = true};
  // One call of each shape shows the kernel. The last is taken, since the first may be a pipeline's
  // trial on uninitialised memory.
  std::map<std::pair<std::string, Shape>, const Layer*> last_calls;
  const auto call_of = [&](const Layer& layer) -> const Layer*& {
    return last_calls[{module_of(layer.name), evidence.full.at(layer.prefix + "input").shape()}];
  };
  const auto has_run = [&](const Layer& layer) {
    return evidence.full.contains(layer.prefix + "input");
  };
  for (const auto& layer : capture.*list) {
    if (has_run(layer)) call_of(layer) = &layer;
  }
  for (const auto& layer : capture.*list) {
    if (!has_run(layer) || call_of(layer) != &layer) continue;
    const auto weight = evidence.full.find(layer.prefix + "weight");
    const auto whole = wholes.find(list == &Capture::layers ? module_of(layer.name) + "/weight"
                                                            : layer.prefix + "weight");
    const bool has_weight = weight != evidence.full.end();
    if (has_weight && whole == wholes.end()) continue;
    if (has_weight && weight->second.shape() != whole->second.shape()) {
      if (weight->second.dimensions() != 2) continue;
      if (weight->second.cols() != whole->second.cols())
        evidence.full.erase(layer.prefix + "output");
      if (weight->second.rows() != whole->second.rows())
        evidence.full.erase(layer.prefix + "grad_input");
    }
    // A DTensor's gradient may be this rank's term of one, or the sum.
    if (capture.ranks.size() > 1 && capture.layouts.contains(layer.prefix + "input") &&
        layer.formula->name() != "linear") {
      for (const char* role : {"grad_weight", "grad_bias"})
        evidence.full.erase(layer.prefix + role);
    }
    evidence.layers.push_back(layer);
  }
  return evidence;
}

double strict_rms(const Diagnosis& diagnosis) {
  return diagnosis.strict.value_or(diagnosis.score).rms;
}

bool only_loses_precision(const Diagnosis& diagnosis) {
  return diagnosis.finding && verdict_of(diagnosis.finding->cause) == Verdict::precision_loss;
}

class LocalJudge {
 public:
  explicit LocalJudge(const JudgeOptions& options) : options_(options) {}

  void add_rank(const Evidence& evidence, std::size_t side) {
    for (auto& tensor : judge(evidence, options_, false).tensors) {
      if (!tensor.unsharded) continue;
      tensor.unsharded->shape = tensor.shape;
      const auto& layer = *std::ranges::find(evidence.layers, tensor.layer, &Layer::name);
      const std::string role = tensor.name.substr(layer.prefix.size());
      const std::string name = module_of(tensor.layer) + '/' + role;
      const auto [entry, is_new] = positions_.try_emplace(name, results_.size());
      if (is_new)
        results_.push_back({{.name = name,
                             .layer = module_of(tensor.layer),
                             .phase = tensor.phase,
                             .dtype = tensor.dtype,
                             .sharded_dtype = tensor.dtype,
                             .shape = tensor.shape},
                            std::string(layer.formula->name()),
                            role});
      const auto badness = [](const Diagnosis& each) {
        return std::pair(each.faulty(), strict_rms(each));
      };
      auto& worst = results_[entry->second].sides[side];
      if (!worst || badness(*tensor.unsharded) > badness(*worst)) worst = tensor.unsharded;
    }
  }

  [[nodiscard]] Judgement finish() const {
    Judgement judgement;
    std::map<std::string, std::size_t> layers;
    for (const auto& result : results_) {
      TensorJudgement tensor = result.tensor;
      tensor.verdict = Verdict::rounding;
      tensor.unsharded = result.sides[0];
      tensor.sharded = result.sides[1];
      for (const std::size_t side : {1U, 0U}) blame(result, side, tensor, judgement);
      const auto [entry, is_new] = layers.try_emplace(tensor.layer, judgement.layers.size());
      if (is_new)
        judgement.layers.push_back({tensor.layer, result.formula, tensor.verdict, false, NAN, NAN});
      Verdict& of_layer = judgement.layers[entry->second].verdict;
      of_layer = std::max(of_layer, tensor.verdict);
      if (is_fault(tensor.verdict) && !judgement.first_faulty)
        judgement.first_faulty = tensor.layer;
      if (is_fault(tensor.verdict)) judgement.verdict = std::max(judgement.verdict, tensor.verdict);
      judgement.tensors.push_back(std::move(tensor));
    }
    if (const auto& shared = judgement.shared_inaccuracies; !shared.empty())
      judgement.notes.push_back(
          "Both sides use a kernel that is off in the same way, so sharding is not the reason: "
          "in " +
          shared.front().first + (shared.size() > 1 ? " and others." : "."));
    return judgement;
  }

 private:
  struct Result {
    TensorJudgement tensor;
    std::string formula;
    std::string role;
    Sides sides{};
  };

  // The other side's sums may be shorter, so any of its layers of that kind may show the same.
  [[nodiscard]] bool is_shared(const Result& result, const Diagnosis& own, std::size_t side) const {
    const auto& other = result.sides[1 - side];
    if (!other) return side == 0;
    if (own.finding && verdict_of(own.finding->cause) == Verdict::overflow) return false;
    if (!only_loses_precision(own)) return other->faulty();
    if (side == 0 && own.finding && own.finding->cause == Cause::low_precision_accumulation)
      return true;
    return std::ranges::any_of(results_, [&](const Result& each) {
      const auto& theirs = each.sides[1 - side];
      return each.formula == result.formula && each.role == result.role && theirs &&
             strict_rms(own) < kSameKernelGrowth * strict_rms(*theirs);
    });
  }

  void blame(const Result& result, std::size_t side, TensorJudgement& tensor,
             Judgement& judgement) const {
    const auto& own = result.sides[side];
    if (!own || !own->faulty()) return;
    if (is_shared(result, *own, side)) {
      judgement.shared_inaccuracies.emplace_back(tensor.name, own->finding);
      return;
    }
    if (!own->finding) {
      tensor.verdict = Verdict::defect;
      return;
    }
    Finding cause =
        own->finding->found_in(side == 0 ? "unsharded" : "sharded", tensor.name, tensor.layer);
    cause.allowed = is_allowed(options_, cause);
    if (!cause.allowed) tensor.verdict = std::max(tensor.verdict, verdict_of(cause.cause));
    report_cause(judgement.causes, std::move(cause));
  }

  const JudgeOptions& options_;
  std::vector<Result> results_;
  std::map<std::string, std::size_t> positions_;
};

}  // namespace

Judgement judge_layers_locally(const Capture& full, const Capture& sharded,
                               const JudgeOptions& options, LayerList list) {
  LocalJudge local(options);
  // Only a run in one process is known to have every weight whole.
  if (full.ranks.size() != 1) return {};
  local.add_rank(own_results(full, 0, full.ranks.front(), list), 0);
  for (std::size_t rank = 0; rank < sharded.ranks.size(); ++rank)
    local.add_rank(own_results(sharded, rank, full.ranks.front(), list), 1);
  return local.finish();
}

}  // namespace shardiff
