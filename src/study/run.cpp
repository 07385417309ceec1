#include "shardiff/study/run.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "shardiff/io/tensor_file.hpp"
#include "shardiff/numeric/progress.hpp"

namespace shardiff {
namespace {

void save_tensors(const std::string& folder, const Evidence& evidence) {
  write_safetensors(folder + "/full.safetensors", {.tensors = evidence.full});
  const auto rank_file = [&](std::size_t rank) {
    return fmt::format("{}/rank{}.safetensors", folder, rank);
  };
  for (std::size_t rank = 0; rank < evidence.ranks.size(); ++rank)
    write_safetensors(rank_file(rank), {.tensors = evidence.ranks[rank]});
}

// Files of further ranks, from an earlier run, would be taken for this one's by rank*.safetensors.
void prepare_save_folder(const std::string& folder, Index ranks) {
  make_folder(folder);
  if (const auto stale = fmt::format("{}/rank{}.safetensors", folder, ranks);
      std::filesystem::exists(stale)) {
    throw InputError(
        "{} is left from a run with more ranks: remove it, or --save to another folder", stale);
  }
}

// How the seeds of --trials fare.
class Trials {
 public:
  void add(const Judgement& judgement, Index seed) {
    ++count_;
    bool failed = false;
    bool differs = false;
    for (const auto& tensor : judgement.tensors) {
      differs = differs || tensor.difference.different > 0;
      if (!tensor.is_result) continue;
      failed = failed || tensor.difference.mismatched > 0;
      failures_[tensor.name] += tensor.difference.mismatched > 0 ? 1 : 0;
      if (tensor.suggested && tensor.difference.different > 0)
        widen(tensor.name, *tensor.suggested);
    }
    bits_differ_ += differs ? 1 : 0;
    failed_ += failed ? 1 : 0;
    faulty_ += is_fault(judgement.verdict) ? 1 : 0;
    if (!failed || is_fault(judgement.verdict)) return;
    if (by_rounding_++ == 0) failing_seed_ = seed;
  }

  // One tolerance must hold on every seed that was seen.
  void widen_suggestions(Judgement& judgement) const {
    for (auto& tensor : judgement.tensors) {
      if (tensor.suggested && widest_.contains(tensor.name))
        tensor.suggested = widest_.at(tensor.name);
    }
  }

  [[nodiscard]] Json json(Index reported_seed) const {
    const auto [low, high] = confidence_interval(by_rounding_, count_);
    return {{"count", count_},
            {"bits_differ", bits_differ_},
            {"failed", failed_},
            {"faulty", faulty_},
            {"failed_by_rounding", by_rounding_},
            {"rate", static_cast<double>(by_rounding_) / static_cast<double>(count_)},
            {"interval", {low, high}},
            {"failing_seed", by_rounding_ > 0 ? Json(failing_seed_) : Json()},
            {"reported_seed", reported_seed},
            {"failed_by_tensor", failures_}};
  }

 private:
  void widen(const std::string& name, const Suggestion& next) {
    Suggestion& widest = widest_.try_emplace(name, next).first->second;
    widest = {std::max(widest.rtol, next.rtol), std::max(widest.atol, next.atol),
              std::max(widest.catches, next.catches)};
  }

  Index count_ = 0;
  Index bits_differ_ = 0;
  Index failed_ = 0;
  Index faulty_ = 0;
  Index by_rounding_ = 0;
  Index failing_seed_ = 0;
  std::map<std::string, Index> failures_;
  std::map<std::string, Suggestion> widest_;
};

void add_gemms(Json& report, const Experiment::Execute& run, Judgement& judgement) {
  Strings notes;
  for (const auto& [side, gemms] :
       {std::pair{"unsharded", &run.unsharded_gemms}, {"sharded", &run.sharded_gemms}}) {
    for (const auto& gemm : *gemms) {
      report["gemms"].push_back(gemm_json(gemm, side));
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
}

void note_backend(const Experiment& experiment, Judgement& judgement) {
  const std::string backend = experiment.backend().name();
  if (backend == "cpu")
    judgement.notes.emplace_back("This ran on a CPU. It does not predict a GPU's bits.");
  if (backend.starts_with("sim:")) {
    judgement.notes.emplace_back(
        "Simulated: this is that GPU's arithmetic under the stated schedule. Only a report or log "
        "from it tells which algorithm cuBLASLt picks there.");
  }
}

bool wants_remedies(const Experiment& experiment, const Judgement& judgement,
                    const RunRequest& request) {
  constexpr double kMostWork = 2e9;  // a few seconds of reruns at the most
  const Case& config = experiment.config();
  if (judgement.verdict != Verdict::rounding || config.collective != Collective::in_process ||
      config.remedies == RemedySearch::never)
    return false;
  return config.remedies == RemedySearch::always ||
         (!request.brief && experiment.op().cost(config).work <= kMostWork);
}

}  // namespace

std::pair<double, double> confidence_interval(Index events, Index trials) {
  constexpr double kZ = 1.959964;
  const auto n = static_cast<double>(trials);
  const auto k = static_cast<double>(events);
  const double centre = (k + (kZ * kZ / 2)) / (n + (kZ * kZ));
  const double half = kZ * std::sqrt((k * (n - k) / n) + (kZ * kZ / 4)) / (n + (kZ * kZ));
  return {events == 0 ? 0 : centre - half, events == trials ? 1 : centre + half};
}

Json run_case(const Json& settings, const RunRequest& request) {
  const Experiment experiment(settings);
  const Case& config = experiment.config();
  if (!request.save.empty() && experiment.reports())
    prepare_save_folder(request.save, config.ranks);
  Json report;
  Judgement worst;
  Case reported = config;
  Trials trials;
  {
    const auto progress = config.trials > 1 ? std::make_unique<Progress>() : nullptr;
    for (Case variant = config; variant.seed < config.seed + config.trials; ++variant.seed) {
      if (progress) progress->update("trial", variant.seed - config.seed + 1, config.trials);
      const auto run = experiment.execute(variant);
      if (!experiment.reports()) continue;
      Judgement judgement =
          judge(run.evidence, config.judge, !request.brief && variant.seed == config.seed);
      trials.add(judgement, variant.seed);
      if (!report.is_null() && judgement.verdict <= worst.verdict) continue;
      report = experiment.start_report("run");
      add_gemms(report, run, judgement);
      if (!request.save.empty()) save_tensors(request.save, run.evidence);
      worst = std::move(judgement);
      reported = variant;
    }
  }
  if (report.is_null()) return report;
  trials.widen_suggestions(worst);
  note_backend(experiment, worst);
  add_judgement(report, worst, config.op == "block");
  if (config.trials > 1) report["trials"] = trials.json(reported.seed);
  if (wants_remedies(experiment, worst, request))
    report["remedies"] = find_remedies(experiment, reported, worst);
  return report;
}

}  // namespace shardiff
