#include "shardiff/study/run.hpp"

#include <algorithm>
#include <filesystem>

#include "shardiff/io/output_file.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/mesh/join.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/hash.hpp"
#include "shardiff/numeric/progress.hpp"
#include "shardiff/report/findings.hpp"
#include "shardiff/report/report.hpp"
#include "trials.hpp"

namespace shardiff {
namespace {

void save_tensors(const std::string& folder, const Evidence& evidence) {
  std::map<std::string, TensorFile> files{
      {folder + "/full.safetensors", {.tensors = evidence.full}}};
  for (Index rank = 0; rank < std::ssize(evidence.ranks); ++rank)
    files[rank_file(folder, rank)].tensors = evidence.ranks[rank];
  write_safetensors(files);
}

bool is_capture(const std::string& path) {
  try {
    return std::filesystem::is_regular_file(path) &&
           open_tensor_file(path).metadata.contains("shardiff");
  } catch (const InputError&) {
    return false;
  }
}

// Files of further ranks, from an earlier run, would be taken for this one's by rank*.safetensors.
void prepare_save_folder(const std::string& folder, Index ranks) {
  make_folder(folder);
  if (const auto stale = rank_file(folder, ranks); std::filesystem::exists(stale)) {
    throw InputError(
        "{} is left from a run with more ranks: remove it, or --save to another folder", stale);
  }
  const std::string first = rank_file(folder, 0);
  if (is_capture(first))
    throw InputError("{} is a capture, and would be replaced. --save to another folder", first);
}

// Also adds a note if any GEMM adds its split-K partial sums in 16 bits.
std::vector<GemmEntry> list_gemms(const Experiment::Run& run, Judgement& judgement) {
  std::vector<GemmEntry> entries;
  Strings notes;
  for (const auto& [side, gemms] :
       {std::pair{"unsharded", &run.unsharded_gemms}, {"sharded", &run.sharded_gemms}}) {
    for (const auto& gemm : *gemms) {
      entries.push_back(gemm_entry(gemm, side));
      if (gemm.algorithm.narrow_partials)
        notes.push_back(fmt::format("the {} {} GEMM ({} slices)", side, word_for(gemm.pass),
                                    gemm.algorithm.splits));
    }
  }
  notes.resize(std::min<std::size_t>(notes.size(), 3));
  if (!notes.empty())
    judgement.notes.push_back(
        fmt::format("Split-K adds its partial sums in 16 bits in {}. PyTorch allows that unless "
                    "allow_*_reduced_precision_reduction is off.",
                    joined(notes, ", ")));
  return entries;
}

void note_backend(const Case& config, Judgement& judgement) {
  if (config[kBackend] == "cpu")
    judgement.notes.emplace_back("This ran on a CPU. It does not predict a GPU's bits.");
  if (backend_settings(config).simulated()) {
    judgement.notes.emplace_back(
        "Simulated: this is that GPU's arithmetic under the stated schedule. Only a report or log "
        "from it tells which algorithm cuBLASLt picks there.");
  }
}

// A planted fault that passes either changed nothing, or is smaller than the noise.
void note_passed_injection(Report& report, const Experiment& experiment, Case variant,
                           const Judgement& judgement) {
  const std::string fault = word_for(variant[kInject].value_or(Injection{}).cause);
  variant.set(kInject, {});
  const Evidence clean = experiment.execute(variant).evidence;
  const bool changed = std::ranges::any_of(judgement.tensors, [&](const TensorJudgement& tensor) {
    const Joined held = join(tensor.name, tensor.shape, clean.ranks, clean.layouts);
    return hash_of(held.tensor()) != tensor.difference.actual_hash;
  });
  std::get<JudgedBody>(report.body).inject_changed_bits = changed;
  add_notes(
      report,
      {changed ? fmt::format("--inject {} changed bits, but by less than rounding does.", fault)
               : fmt::format("--inject {} changed no bit at these sizes and settings, so this "
                             "pass says nothing about that fault.",
                             fault)});
}

bool wants_remedies(const Experiment& experiment, const Judgement& judgement,
                    const RunRequest& request) {
  constexpr double kMostWork = 2e9;  // a few seconds of reruns at the most
  const Case& config = experiment.config();
  if (judgement.verdict != Verdict::rounding || config[kCollective] != Collective::in_process ||
      config[kRemedies] == RemedySearch::never)
    return false;
  return config[kRemedies] == RemedySearch::always ||
         (!request.brief && experiment.op().runnable().cost(config).work <= kMostWork);
}

// The verdict is already known, and is not lost to an optional search.
void add_remedies(Report& report, const Experiment& experiment, const Case& config,
                  const Judgement& judgement) {
  const Strings skipped{"Settings that might make the bits equal were not tried: memory ran out."};
  try {
    std::get<JudgedBody>(report.body).remedies = find_remedies(experiment, config, judgement);
  } catch (const MemoryError&) {
    add_notes(report, skipped);
  } catch (const std::bad_alloc&) {
    add_notes(report, skipped);
  }
}

}  // namespace

Report run_case(const Json& settings, const RunRequest& request) {
  const Experiment experiment(settings);
  const Case& config = experiment.config();
  if (!request.save.empty() && experiment.reports())
    prepare_save_folder(request.save, config[kRanks]);
  std::vector<GemmEntry> gemms;
  Judgement worst;
  Case reported = config;
  Trials trials;
  {
    const auto progress = config[kTrials] > 1 ? std::make_unique<Progress>() : nullptr;
    for (Case variant = config; variant[kSeed] < config[kSeed] + config[kTrials];
         variant.set(kSeed, variant[kSeed] + 1)) {
      if (progress) progress->update("trial", variant[kSeed] - config[kSeed] + 1, config[kTrials]);
      const auto run = experiment.execute(variant);
      if (!experiment.reports()) continue;
      Judgement judgement = judge(run.evidence, judge_settings(config),
                                  !request.brief && variant[kSeed] == config[kSeed]);
      trials.add(judgement, variant[kSeed]);
      if (variant[kSeed] != config[kSeed] && judgement.verdict <= worst.verdict) continue;
      gemms = list_gemms(run, judgement);
      if (!request.save.empty()) save_tensors(request.save, run.evidence);
      worst = std::move(judgement);
      reported = variant;
    }
  }
  if (!experiment.reports()) return {};
  trials.widen_suggestions(worst);
  note_backend(config, worst);
  Report report = experiment.start_report("run");
  JudgedBody& body = add_judgement(report, worst, experiment.op().chain != Chain::none);
  body.gemms = std::move(gemms);
  // Other processes have ended by now, so their ranks cannot run again.
  const bool named = std::ranges::any_of(worst.causes, &Finding::allowed);
  if (config[kInject] && is_pass(worst.verdict) && !named &&
      config[kCollective] == Collective::in_process)
    note_passed_injection(report, experiment, reported, worst);
  if (config[kTrials] > 1) body.trials = trials.entry(reported[kSeed]);
  if (wants_remedies(experiment, worst, request)) add_remedies(report, experiment, reported, worst);
  return report;
}

}  // namespace shardiff
