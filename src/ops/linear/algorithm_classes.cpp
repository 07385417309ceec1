#include "shardiff/ops/linear/algorithm_classes.hpp"

#include <algorithm>
#include <chrono>

#include "shardiff/backend/schedule.hpp"
#include "shardiff/backend/sim/sim_backend.hpp"
#include "shardiff/backend/sim/tensor_core.hpp"
#include "shardiff/judge/judgement.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/hash.hpp"
#include "shardiff/ops/linear/formula.hpp"

namespace shardiff {
namespace {

// The GEMM as the one result of a linear layer, so that it is judged as any other.
void judge_class(const Gemm& gemm, const Tensor& result, const Algorithm& algorithm,
                 AlgorithmClass& group) {
  constexpr std::array<std::array<const char*, 3>, 3> kNames{
      {{"input", "weight", "output"},
       {"grad_output", "weight", "grad_input"},
       {"grad_output", "input", "grad_weight"}}};
  const auto& [a, b, out] = kNames[static_cast<std::size_t>(gemm.pass)];
  // Asked-for TF32 is no fault, whichever way an algorithm rounds to it.
  JudgeOptions options{.sample = std::max<Index>(8192, (Index{1} << 25) / gemm.k())};
  if (gemm.options.tf32) options.allow.push_back(kAllowTf32);
  Evidence evidence{{{.formula = shared_formula(LinearFormula{})}},
                    {{a, gemm.a}, {b, gemm.b}, {out, result}},
                    {}};
  if (gemm.bias) evidence.full["bias"] = *gemm.bias;
  if (algorithm.narrow_partials) evidence.unsharded.roundings[out] = algorithm.splits;
  const Judgement judgement = judge(evidence, options, false);
  const Diagnosis error = judgement.tensors.front().unsharded.value_or(Diagnosis{});
  group.rms_sigmas = error.score.rms;
  group.unjudged = error.score.unjudged;
  group.verdict = std::max(judgement.verdict, Verdict::rounding);
  if (!is_fault(group.verdict)) return;
  group.problems.push_back(judgement.causes.empty() || !judgement.causes.front().is_fault()
                               ? "its result is wrong in " +
                                     error.location.value_or(Location{}).text
                               : judgement.causes.front().evidence);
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

class Classifier {
 public:
  Classifier(Backend& backend, const Gemm& ordinary, const Gemm& cancelling,
             const ClassSearch& search)
      : backend_(backend),
        ordinary_(ordinary),
        cancelling_(cancelling),
        search_(search),
        bench_(backend.bench(ordinary)),
        twin_(backend.bench(cancelling)),
        study_{ordinary.pass, "", ordinary.m(), ordinary.n(), ordinary.k()} {}

  GemmStudy run() {
    try {
      const Candidates candidates = bench_->enumerate(search_.exhaustive);
      study_.chosen = candidates.default_choice;
      study_.heuristic = candidates.heuristic_choice;
      study_.cut_off = candidates.cut_off;
      for (const auto& algorithm : candidates.algorithms) consider(algorithm);
    } catch (const WorkerLost& error) {
      study_.failed.push_back({"", error.what()});
    }
    if (out_of_time_ > 0)
      study_.cut_off.push_back(
          fmt::format("{} that there was no time to run", counted(out_of_time_, "algorithm")));
    for (const auto& [name, family] : families_) {
      if (family.left_out == 0) continue;
      study_.cut_off.push_back(fmt::format("{} more of {}, after {} faulted or hung",
                                           family.left_out, name, family.fatal));
    }
    return study_;
  }

 private:
  // The algorithms with one id. Each that is fatal costs seconds, and its kin usually are too.
  struct Family {
    Index fatal = 0;
    Index left_out = 0;
  };
  static constexpr Index kMostFatalInFamily = 2;

  void consider(const Algorithm& algorithm) {
    Family& family = families_[algorithm.name.substr(0, algorithm.name.find(','))];
    const bool required = algorithm.name == study_.chosen || algorithm.name == study_.heuristic;
    if (!required && seconds_ > search_.seconds) {
      ++out_of_time_;
    } else if (!required && !search_.exhaustive && family.fatal >= kMostFatalInFamily) {
      ++family.left_out;
    } else {
      const auto start = std::chrono::steady_clock::now();
      const bool fatal = try_on_both_inputs(algorithm) == Attempt::End::fatal;
      const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
      // Time that a fault took is not taken from the algorithms after it.
      seconds_ += fatal || std::exchange(restarted_, false) ? 0 : taken.count();
      restarted_ = restarted_ || fatal;
      family.fatal += fatal ? 1 : 0;
    }
  }

  Attempt::End try_on_both_inputs(const Algorithm& candidate) {
    const Attempt first = bench_->attempt(candidate, true);
    const Attempt last = first.end == Attempt::End::ran ? twin_->attempt(candidate, false) : first;
    const Algorithm algorithm = first.ran_as.value_or(candidate);
    const bool chosen = candidate.name == study_.chosen;
    if (chosen) study_.chosen = algorithm.name;
    if (last.end == Attempt::End::ran) {
      place_in_class(algorithm, first, last);
    } else if (last.end == Attempt::End::refused && !chosen) {
      ++study_.refused;
    } else {
      const bool refused = last.end == Attempt::End::refused;
      study_.failed.push_back(
          {algorithm.name, (refused ? "it refused to start: " : "") + last.reason});
    }
    return last.end;
  }

  void place_in_class(const Algorithm& algorithm, const Attempt& attempt, const Attempt& on_twin) {
    Strings problems = attempt.problems;
    for (const auto& problem : on_twin.problems) {
      if (std::ranges::count(problems, problem) == 0) problems.push_back(problem);
    }
    const auto key = std::tuple(attempt.fingerprint, on_twin.fingerprint, problems);
    if (!known_.contains(key)) {
      study_.classes.push_back(class_of_last_results(algorithm, problems));
      known_[key] = study_.classes.size() - 1;
    }
    add_to_class(study_.classes[known_[key]], algorithm, attempt);
  }

  AlgorithmClass class_of_last_results(const Algorithm& algorithm, const Strings& problems) {
    const Tensor result = bench_->last_result();
    const Tensor twin_result = twin_->last_result();
    AlgorithmClass group;
    group.hash = hash_of(hash_of(result) + hash_of(twin_result));
    for (const auto& part : search_.parts)
      group.part_hashes.push_back(hash_of(part_of(result, part)) +
                                  hash_of(part_of(twin_result, part)));
    judge_class(ordinary_, result, algorithm, group);
    group.problems.insert(group.problems.end(), problems.begin(), problems.end());
    if (!problems.empty()) group.verdict = Verdict::defect;
    group.simulated_as = matching_schedule(backend_, cancelling_, twin_result, algorithm);
    return group;
  }

  const Backend& backend_;
  const Gemm& ordinary_;
  const Gemm& cancelling_;
  const ClassSearch& search_;
  std::unique_ptr<GemmBench> bench_;
  std::unique_ptr<GemmBench> twin_;
  GemmStudy study_;
  std::map<std::tuple<std::uint64_t, std::uint64_t, Strings>, std::size_t> known_;
  std::map<std::string, Family> families_;
  double seconds_ = 0;      // by the wall clock, so with the judging on the host
  bool restarted_ = false;  // the next attempt waits for a new process
  Index out_of_time_ = 0;
};

}  // namespace

const Algorithm* GemmStudy::chosen_algorithm() const {
  const AlgorithmClass* group = chosen_class();
  return group == nullptr ? nullptr
                          : &*std::ranges::find(group->algorithms, chosen, &Algorithm::name);
}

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
  return Classifier(backend, ordinary, cancelling, search).run();
}

}  // namespace shardiff
