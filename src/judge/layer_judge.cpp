#include "layer_judge.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "advice.hpp"
#include "diagnose.hpp"
#include "difference_map.hpp"
#include "differences.hpp"
#include "shardiff/judge/few_roundings.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/sums.hpp"
#include "shared_inaccuracy.hpp"

namespace shardiff {
namespace {

std::vector<Subject> subjects_of(const Side& side, const Role& role, const Standard& standard) {
  std::vector<Subject> subjects;
  for (const auto& copy : side.tensors.at(role.name).copies)
    subjects.push_back(standard.subject_for(copy.tensor, standard.strict));
  return subjects;
}

// One side's standard for a result, and how each of its copies does under it.
struct Scored {
  Standard standard;
  std::vector<Score> scores{};
};

class LayerJudge {
 public:
  LayerJudge(const Evidence& evidence, const Layer& layer, const JudgeOptions& options,
             bool with_maps, std::vector<Role> roles, Judgement& judgement)
      : evidence_(evidence),
        layer_(layer),
        options_(options),
        with_maps_(with_maps),
        roles_(std::move(roles)),
        judgement_(judgement),
        unsharded_(layer, roles_, evidence.full, {own_tensors()}, {}, evidence.unsharded) {
    if (!evidence.ranks.empty())
      sharded_.emplace(layer, roles_, evidence.full, evidence.ranks, evidence.layouts,
                       evidence.sharded, &unsharded_.problem());
    if (!evidence.sharded_alone) sides_.push_back({&unsharded_, "unsharded", {}, {}});
    if (sharded_) sides_.push_back({&*sharded_, "sharded", {}, {}});
    for (const auto& tensor : judgement.tensors) {
      if (tensor.name.starts_with(layer.prefix)) earlier_tensors_.insert(tensor.name);
    }
  }

  void run() {
    for (const auto& role : roles_) {
      if (sharded_ && !sharded_->tensors.contains(role.name)) {
        judgement_.notes.push_back(
            fmt::format("No rank has '{}{}', so it was not judged.", layer_.prefix, role.name));
      } else if (role.is_result()) {
        judge_result(role);
      } else if (sharded_) {
        judge_operand(role, *sharded_);
      }
    }
  }

 private:
  [[nodiscard]] TensorMap own_tensors() const {
    TensorMap tensors;
    for (const auto& role : roles_)
      tensors[layer_.prefix + role.name] = evidence_.full.at(layer_.prefix + role.name);
    return tensors;
  }

  [[nodiscard]] const Joined& held(const Role& role) const {
    return (sharded_ ? *sharded_ : unsharded_).tensors.at(role.name);
  }
  [[nodiscard]] const Tensor& expected(const Role& role) const {
    return unsharded_.tensors.at(role.name).tensor();
  }

  [[nodiscard]] TensorJudgement compared(const Role& role) const {
    TensorJudgement tensor{.name = layer_.prefix + role.name,
                           .layer = layer_.name,
                           .phase = role.phase,
                           .is_result = role.is_result(),
                           .has_tokens = role.has_tokens(),
                           .dtype = expected(role).dtype(),
                           .sharded_dtype = held(role).tensor().dtype(),
                           .shape = expected(role).shape(),
                           .layout = layout_text(held(role).layout)};
    const Tolerance tolerance = tolerance_in_force(options_, tensor.dtype, tensor.sharded_dtype);
    tensor.difference = furthest_difference(expected(role), held(role), tolerance);
    if (tensor.difference.different > 0 || tensor.dtype != tensor.sharded_dtype)
      tensor.verdict = Verdict::rounding;
    return tensor;
  }

  // Records a finding, and returns the verdict that it gives.
  Verdict report(const Finding& finding, const char* side, const std::string& tensor) {
    const bool allowed = is_allowed(options_, finding);
    Finding listed = finding.found_in(side, tensor, layer_.name);
    listed.allowed = allowed;
    report_cause(judgement_.causes, std::move(listed));
    return allowed ? Verdict::rounding : verdict_of(finding.cause);
  }

  void note_checked_operand(const Role& role, const Side& sharded) {
    if (sharded.shares_problem || bitwise_equal(expected(role), held(role).tensor())) return;
    TensorJudgement tensor = compared(role);
    tensor.relative_difference = measure_gap(expected(role), held(role).tensor()).relative_rms();
    tensor.inherited = true;
    const Finding finding{Cause::inherited,
                          "it differs before this step, which is judged on its own inputs"};
    tensor.verdict = report(finding, "sharded", tensor.name);
    differing_operands_[role.name] = finding;
    operand_causes_.try_emplace(finding.cause, finding);
    operand_gaps_[role.name] = tensor.relative_difference;
    judgement_.tensors.push_back(std::move(tensor));
  }

  void judge_operand(const Role& role, const Side& sharded) {
    // An operand can be the result of the layer before, and is then listed there.
    const bool listed = earlier_tensors_.contains(layer_.prefix + role.name);
    const bool in_model = evidence_.chain != Chain::none || listed;
    const auto own_test = layer_.formula->hypotheses().why_operand_differs;
    if (evidence_.chain == Chain::inputs_checked) return note_checked_operand(role, sharded);
    auto finding =
        own_test && !sharded.shares_problem ? own_test(unsharded_, sharded, role) : std::nullopt;
    if (!finding) finding = explain_operand(evidence_, sharded, role, expected(role), in_model);
    if (!finding) return;
    TensorJudgement tensor = compared(role);
    const Gap gap = measure_gap(expected(role), held(role).tensor());
    tensor.relative_difference = gap.relative_rms();
    tensor.rms = gap.expected_rms;

    const double energy = square(gap.expected_rms) * static_cast<double>(expected(role).size());
    const bool few_tokens = role.has_tokens() && expected(role).rows() < kFewTokens;
    if (kMostCarriedByOne * square(gap.expected_max) < energy && !few_tokens)
      tensor.factor = gap.factor;
    tensor.inherited = finding->cause == Cause::inherited;
    tensor.verdict = report(*finding, "sharded", tensor.name);
    differing_operands_[role.name] = *finding;
    operand_causes_.try_emplace(finding->cause, *finding);
    if (tensor.inherited) question_inheritance(sharded, role, expected(role), gap, tensor);
    operand_gaps_[role.name] = tensor.relative_difference;
    if (!listed) judgement_.tensors.push_back(std::move(tensor));
  }

  // In the order of `sides_`. Sides with the same operands share one pass over the reference.
  [[nodiscard]] std::vector<Scored> strict_scores(const Role& role, bool same_bits,
                                                  Index sample) const {
    const ScoreOptions options{.sample = sample};
    const bool shared = sides_.size() == 2 && sharded_ && sharded_->shares_problem &&
                        sharded_->compute_dtype() == unsharded_.compute_dtype();
    std::vector<Scored> scored;
    std::vector<std::vector<Subject>> subjects;
    for (const auto& record : sides_) {
      const Side& side = *record.side;
      const Reference reference = shared && !scored.empty()
                                      ? scored.front().standard.reference
                                      : side.problem().reference(role.name, side.assumptions(role));
      scored.push_back({Standard(side, role, reference, options_)});
      subjects.push_back(subjects_of(side, role, scored.back().standard));
      if (!shared) scored.back().scores = score(reference, subjects.back(), options);
    }
    if (!shared) return scored;
    const bool alike = same_bits && scored[0].standard.strict == scored[1].standard.strict;
    if (!alike) subjects[1].push_back(subjects[0].front());
    scored[1].scores = score(scored[0].standard.reference, subjects[1], options);
    scored[0].scores = {scored[1].scores.back()};
    scored[1].scores.resize(held(role).copies.size());
    // With the same bits, the unsharded result is tested shard by shard too.
    if (alike) scored[0].standard.shards = scored[1].standard.shards;
    return scored;
  }

  // With no one value for an operand there is no reference for the results that need it.
  [[nodiscard]] static bool can_judge(const Side& side, const Role& role) {
    return std::ranges::all_of(
        role.needs, [&](const auto& need) { return side.tensors.at(need).replicas_agree(); });
  }

  // The two sides were compared in full, so a sample must not pass over their largest difference.
  [[nodiscard]] bool fails_at(Index element, const Role& role,
                              const std::vector<Scored>& scored) const {
    for (std::size_t i = 0; element >= 0 && i < sides_.size(); ++i) {
      const Standard& standard = scored[i].standard;
      const ScoreOptions there{.only = probe_around(element, standard.reference)};
      for (const Score& spot :
           score(standard.reference, subjects_of(*sides_[i].side, role, standard), there)) {
        if (!(spot.max.value <= spot.max_limit)) return true;
      }
    }
    return false;
  }

  void diagnose_sides(const Role& role, const TensorJudgement& tensor) {
    const bool same_bits = tensor.verdict == Verdict::identical;
    JudgeOptions options = options_;
    auto scored = strict_scores(role, same_bits, options.sample);
    if (options.sample > 0 && evidence_.chain != Chain::inputs_checked &&
        fails_at(tensor.difference.max_abs.at, role, scored)) {
      options.sample = 0;
      scored = strict_scores(role, same_bits, 0);
    }
    for (std::size_t i = 0; i < sides_.size(); ++i) {
      SideRecord& record = sides_[i];
      if (!can_judge(*record.side, role)) continue;
      Diagnosis diagnosis =
          diagnose(record, role, scored[i].standard, expected(role), scored[i].scores, options);
      const auto known = record.side->hints.narrow_accumulator.find(tensor.name);
      if (!diagnosis.faulty() && known != record.side->hints.narrow_accumulator.end()) {
        diagnosis.finding = {
            Cause::low_precision_accumulation,
            fmt::format("its GEMM is set to accumulate in {}", name_of(known->second))};
      }
      if (diagnosis.finding) record.causes.insert(diagnosis.finding->cause);
      record.diagnoses[role.name] = std::move(diagnosis);
    }
  }

  // If both sides of a capture are off alike, notes that, and returns the power that is left.
  std::optional<double> note_shared_inaccuracy(const Role& role, const TensorJudgement& tensor,
                                               const Gap& gap) {
    if (!is_captured(evidence_.chain) || !sharded_ || sides_.size() != 2 ||
        !held(role).replicas_agree())
      return std::nullopt;
    const Diagnosis* first = sides_[0].diagnosis_of(role);
    const Diagnosis* second = sides_[1].diagnosis_of(role);
    if (!first || !second) return std::nullopt;
    double operands = 0;
    for (const auto& need : role.needs)
      operands = std::max(operands, operand_gaps_.contains(need) ? operand_gaps_.at(need) : 0);
    const double rounding = few_roundings(coarser(sharded_->compute_dtype(), tensor.dtype));
    const auto power = power_despite_shared_error(*first, *second, gap,
                                                  rounding + (kMostAmplification * operands));
    if (!power) return std::nullopt;
    judgement_.shared_inaccuracies.emplace_back(tensor.name,
                                                (first->faulty() ? first : second)->finding);
    return power;
  }

  // Faults first, then why the bits differ, and then the allowances that a pass needed.
  void report_causes(const Role& role, TensorJudgement& tensor, bool shared) {
    const bool differs = tensor.verdict != Verdict::identical;
    bool said_why = shared;
    for (const auto& record : sides_) {
      const Diagnosis* diagnosis = record.diagnosis_of(role);
      if (!diagnosis || shared) continue;
      if (diagnosis->unexplained) tensor.verdict = Verdict::defect;
      if (!diagnosis->finding) continue;
      // These two allow for the data, whichever way the work is split.
      const Cause cause = diagnosis->finding->cause;
      said_why = said_why ||
                 (cause != Cause::reduction_order && cause != Cause::gemm_algorithm &&
                  !record.side->split_of(role).summed) ||
                 diagnosis->faulty();
      if (diagnosis->faulty())
        tensor.verdict =
            std::max(tensor.verdict, report(*diagnosis->finding, record.name, tensor.name));
    }
    if (differs) blame_operands(role, tensor);
    if (sharded_ && differs && tensor.verdict == Verdict::rounding && !tensor.inherited &&
        !said_why)
      report(explain_rounding(*sharded_, role, tensor), "sharded", tensor.name);
    for (const auto& record : sides_) {
      const Diagnosis* diagnosis = record.diagnosis_of(role);
      if (diagnosis && !shared && diagnosis->finding && !diagnosis->faulty())
        report(*diagnosis->finding, record.name, tensor.name);
    }
  }

  // A result takes the verdict of the operands that made it differ.
  void blame_operands(const Role& role, TensorJudgement& tensor) {
    const auto blame = [&](const Finding& finding) {
      const Verdict verdict = report(finding, "sharded", tensor.name);
      tensor.inherited = tensor.inherited || !is_fault(verdict);
      tensor.verdict = std::max(tensor.verdict, verdict);
    };
    for (const auto& need : role.needs) {
      if (differing_operands_.contains(need)) blame(differing_operands_.at(need));
    }
    // Through the result that it follows, it rests on every operand.
    for (const auto& [cause, finding] : operand_causes_) {
      if (!role.follows.empty()) blame(finding);
    }
    tensor.inherited = tensor.inherited && tensor.verdict == Verdict::rounding;
  }

  void judge_result(const Role& role) {
    TensorJudgement tensor = compared(role);
    const bool differs = tensor.verdict != Verdict::identical;
    Gap gap;
    if (sides_.size() == 2 && (differs || tensor.difference.elements <= kLargestIdenticalToAdvise))
      gap = rounding_gap(expected(role), held(role).tensor());
    tensor.relative_difference = gap.non_finite > 0 ? HUGE_VAL : gap.relative_rms();
    diagnose_sides(role, tensor);
    const auto shared_power = note_shared_inaccuracy(role, tensor, gap);
    bool unjudged = false;
    for (const auto& record : sides_) {
      const Diagnosis* diagnosis = record.diagnosis_of(role);
      if (!diagnosis) continue;
      auto& error = record.side == &unsharded_ ? tensor.unsharded : tensor.sharded;
      error = *diagnosis;
      if (shared_power) {
        error = Diagnosis{diagnosis->strict.value_or(diagnosis->score)};
        error->score.power = {.whole = *shared_power};
      }
      unjudged = unjudged || diagnosis->score.unjudged > 0 || diagnosis->missing;
    }
    report_causes(role, tensor, shared_power.has_value());
    if (sharded_ && !can_judge(*sharded_, role) && is_pass(tensor.verdict) &&
        evidence_.chain != Chain::inputs_checked) {
      unjudged = true;
      judgement_.missing.push_back(
          {fmt::format("The ranks' copies of an operand of {} differ, so it has no reference",
                       tensor.name),
           "Check each rank's file alone, or make the replicas equal."});
    }
    if (unjudged && is_pass(tensor.verdict)) {
      tensor.verdict = Verdict::inconclusive;
      tensor.inherited = false;
    }
    if (is_pass(tensor.verdict) && tensor.sharded && gap.expected_max > 0)
      tensor.suggested = suggest_tolerance(tensor, gap, layer_.formula->errs_by_one_factor());
    if (with_maps_ && tensor.difference.different > 0 && tensor.difference.elements > 1 &&
        (!is_captured(evidence_.chain) || is_fault(tensor.verdict))) {
      tensor.map = map_difference(expected(role), held(role));
    }
    judgement_.tensors.push_back(std::move(tensor));
  }

  // Equal tensors get a tolerance too, for other seeds, where measuring them costs little.
  static constexpr Index kLargestIdenticalToAdvise = Index{1} << 24;

  const Evidence& evidence_;
  const Layer& layer_;
  const JudgeOptions& options_;
  bool with_maps_;
  std::vector<Role> roles_;
  Judgement& judgement_;
  Side unsharded_;
  std::optional<Side> sharded_;
  std::vector<SideRecord> sides_;
  std::set<std::string> earlier_tensors_;
  std::map<std::string, Finding> differing_operands_;
  std::map<std::string, double> operand_gaps_;
  std::map<Cause, Finding> operand_causes_;  // the first of each kind
};

// A result whose name ends in NAME stands for one result for each parameter.
std::set<std::string> results_on_ranks(const Evidence& evidence, const Layer& layer) {
  std::set<std::string> names;
  for (const auto& result : layer.formula->result_names()) {
    const std::string stem = result.substr(0, result.find("NAME"));
    for (const auto& rank : evidence.ranks) {
      if (rank.contains(layer.prefix + result)) names.insert(result);
      for (const auto& rest : stem == result ? Strings{} : names_after(layer.prefix + stem, rank))
        names.insert(stem + rest);
    }
  }
  return names;
}

}  // namespace

bool judge_layer(const Evidence& evidence, const Layer& layer, const JudgeOptions& options,
                 bool with_maps, Judgement& judgement) {
  const TensorMap own = tensors_under(layer.prefix, evidence.full);
  if (own.empty() && layer.optional) return false;
  try {
    auto roles = layer.formula->roles(own);
    if (std::ranges::none_of(roles, &Role::is_result)) {
      if (layer.optional) return false;
      Strings found;
      for (const auto& [name, tensor] : own) found.push_back(name);
      found.resize(std::min<std::size_t>(found.size(), 12));
      throw InputError(
          "the unsharded file holds no result of a {}, only: {}. Map names with --name {}=NAME",
          layer.formula->name(), joined(found, ", "), layer.formula->result_names().front());
    }
    for (const auto& result : results_on_ranks(evidence, layer)) {
      if (!own.contains(result))
        judgement.notes.push_back(fmt::format(
            "The unsharded side has no '{}{}', so it was not judged.", layer.prefix, result));
    }
    LayerJudge(evidence, layer, options, with_maps, std::move(roles), judgement).run();
  } catch (const InputError& error) {
    if (evidence.skips_misfits) {
      std::erase_if(judgement.tensors, [&](const auto& each) { return each.layer == layer.name; });
      return false;
    }
    if (layer.name.empty()) throw;
    throw InputError("{}: {}", layer.name, error.what());
  }
  return true;
}

}  // namespace shardiff
