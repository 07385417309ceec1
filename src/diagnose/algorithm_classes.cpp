#include "shardiff/diagnose/algorithm_classes.hpp"

#include <algorithm>

#include "shardiff/backend/schedule.hpp"
#include "shardiff/backend/sim/sim_backend.hpp"
#include "shardiff/backend/sim/tensor_core.hpp"
#include "shardiff/diagnose/judgement.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/hash.hpp"

namespace shardiff {
namespace {

// The GEMM as the one result of a linear layer, so that it is judged as any other.
void judge_class(const Gemm& gemm, const Tensor& result, AlgorithmClass& group) {
  constexpr std::array<std::array<const char*, 3>, 3> kNames{
      {{"input", "weight", "output"},
       {"grad_output", "weight", "grad_input"},
       {"grad_output", "input", "grad_weight"}}};
  const auto& [a, b, out] = kNames[static_cast<std::size_t>(gemm.pass)];
  // Asked-for TF32 is no fault, whichever way an algorithm rounds to it.
  JudgeOptions options{.sample = std::max<Index>(8192, (Index{1} << 25) / gemm.k())};
  if (gemm.options.tf32) options.allow.push_back(kAllowTf32);
  Evidence evidence{{{"", "", &kLinearFormula, {}}}, {{a, gemm.a}, {b, gemm.b}, {out, result}}, {}};
  if (gemm.bias) evidence.full["bias"] = *gemm.bias;
  const Algorithm& algorithm = group.algorithms.front();
  if (algorithm.narrow_partials) evidence.unsharded.roundings[out] = algorithm.splits;
  const Judgement judgement = judge(evidence, options, false);
  const SideError error = judgement.tensors.front().unsharded.value_or(SideError{});
  group.rms_sigmas = error.score.rms;
  group.unjudged = error.score.unjudged;
  group.verdict = std::max(judgement.verdict, Verdict::rounding);
  if (!is_fault(group.verdict)) return;
  group.problems.push_back(judgement.causes.empty() ? "its result is wrong in " +
                                                          error.location.value_or(Location{}).text
                                                    : judgement.causes.front().finding.evidence);
}

// Tries schedules on a corner of the result. No tile shape changes an element's order of additions.
std::string matching_schedule(const Backend& backend, const Gemm& gemm, const Tensor& result,
                              const Algorithm& algorithm) {
  const Environment facts = backend.environment();
  const auto capability =
      std::ranges::find(facts, "compute_capability", &Environment::value_type::first);
  if (capability == facts.end()) return "";
  const Region corner{{0, std::min<Index>(gemm.m(), 8)}, {0, std::min<Index>(gemm.n(), 64)}};
  Gemm small = gemm;
  small.a = slice(gemm.a, 1 - gemm.a_k_dim(), corner.rows).in_memory();
  small.b = slice(gemm.b, 1 - gemm.b_k_dim(), corner.cols).in_memory();
  if (gemm.bias) small.bias = slice(*gemm.bias, 0, corner.cols);
  try {
    const auto simulator = make_sim_backend(simulated_gpu_for_capability(capability->second));
    for (const auto& schedule : plausible_schedules(algorithm.splits, gemm)) {
      small.options.algo = schedule_text(schedule);
      if (bitwise_equal(simulator->gemm(small).values, part_of(result, corner)))
        return small.options.algo;
    }
  } catch (const Unsupported&) {
    return "";  // a GPU or dtype that is not simulated
  }
  return "";
}

void add_to_class(AlgorithmClass& group, const Algorithm& algorithm, const Attempt& attempt) {
  const bool fastest =
      attempt.microseconds && (!group.best_us || attempt.microseconds < group.best_us);
  group.algorithms.insert(fastest ? group.algorithms.begin() : group.algorithms.end(), algorithm);
  if (fastest) group.best_us = attempt.microseconds;
}

}  // namespace

bool AlgorithmClass::contains(const std::string& name) const {
  return std::ranges::count(algorithms, name, &Algorithm::name) > 0;
}

const AlgorithmClass* GemmStudy::chosen_class() const {
  const auto found = std::ranges::find_if(
      classes, [&](const AlgorithmClass& group) { return group.contains(chosen); });
  return found == classes.end() ? nullptr : &*found;
}

Gemm cancelling_twin(const Gemm& gemm) {
  const auto repeated = [half = gemm.k() / 2, k = gemm.k()](const Tensor& matrix, int dim,
                                                            float sign) {
    const Tensor first = slice(matrix, dim, {0, half});
    // An odd term in the middle would outweigh the rounding, so it is zero.
    const Tensor middle =
        scaled(slice(matrix, dim, {half, k - (2 * half)}), half > 0 ? 0.0F : 1.0F, matrix.dtype());
    return concatenate({first, middle, scaled(first, sign, matrix.dtype())}, dim).in_memory();
  };
  Gemm twin = gemm;
  twin.a = repeated(gemm.a, gemm.a_k_dim(), 1);
  twin.b = repeated(gemm.b, gemm.b_k_dim(), -1);
  if (gemm.bias) twin.bias = filled(gemm.bias->dtype(), gemm.bias->shape(), 0);
  return twin;
}

GemmStudy classify_algorithms(Backend& backend, const Gemm& ordinary, const Gemm& cancelling,
                              const ClassSearch& search) {
  const auto bench = backend.bench(ordinary);
  const auto twin = backend.bench(cancelling);
  const Candidates candidates = bench->enumerate(search.exhaustive);
  GemmStudy study{ordinary.pass,
                  "",
                  ordinary.m(),
                  ordinary.n(),
                  ordinary.k(),
                  candidates.default_choice,
                  candidates.heuristic_choice,
                  {},
                  candidates.cut_off};
  std::map<std::tuple<std::uint64_t, std::uint64_t, Strings>, std::size_t> known;
  // A default search on a GPU should take seconds, and a layer has six to nine GEMMs.
  constexpr double kMostMicroseconds = 600'000;
  double microseconds = 0;
  Index skipped = 0;
  for (const auto& algorithm : candidates.algorithms) {
    const bool essential = algorithm.name == study.chosen || algorithm.name == study.heuristic;
    if (!search.exhaustive && !essential && backend.name() == "cuda" &&
        microseconds > kMostMicroseconds) {
      ++skipped;
      continue;
    }
    const auto attempt = bench->attempt(algorithm);
    const auto second = attempt ? twin->attempt(algorithm) : std::nullopt;
    if (!attempt || !second) continue;
    microseconds += 2 * (attempt->microseconds.value_or(0) + second->microseconds.value_or(0));
    const auto [entry, is_new] = known.try_emplace(
        {attempt->fingerprint, second->fingerprint, attempt->problems}, study.classes.size());
    if (is_new) study.classes.emplace_back();
    AlgorithmClass& group = study.classes[entry->second];
    add_to_class(group, algorithm, *attempt);
    if (!is_new) continue;
    const Tensor result = bench->last_result();
    const Tensor twin_result = twin->last_result();
    group.hash = hash_of(hash_of(result) + hash_of(twin_result));
    for (const auto& part : search.parts)
      group.part_hashes.push_back(hash_of(part_of(result, part)) +
                                  hash_of(part_of(twin_result, part)));
    judge_class(ordinary, result, group);
    group.problems.insert(group.problems.end(), attempt->problems.begin(), attempt->problems.end());
    if (!attempt->problems.empty()) group.verdict = Verdict::defect;
    group.simulated_as = matching_schedule(backend, cancelling, twin_result, algorithm);
  }
  if (skipped > 0)
    study.cut_off.push_back(
        fmt::format("{} that there was no time to run", counted(skipped, "algorithm")));
  return study;
}

}  // namespace shardiff
