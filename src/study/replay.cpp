#include "shardiff/study/replay.hpp"

#include <algorithm>
#include <set>

#include "shardiff/backend/cpu/openblas.hpp"
#include "shardiff/backend/cuda/algo_config.hpp"
#include "shardiff/backend/cuda/cuda_backend.hpp"
#include "shardiff/backend/sim/sim_backend.hpp"
#include "shardiff/backend/sim/tensor_core.hpp"
#include "shardiff/collective/launcher.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/reading.hpp"
#include "shardiff/study/algos.hpp"
#include "shardiff/study/check.hpp"
#include "shardiff/study/compare.hpp"
#include "shardiff/study/diff.hpp"
#include "shardiff/study/run.hpp"
#include "shardiff/study/source_files.hpp"

namespace shardiff {
namespace {

struct Substitution {
  std::map<std::string, std::string> declined;  // by "SIDE TENSOR": the algorithm that is not known
  Strings notes;
};

// Pins each GEMM of a GPU's report for the simulator. Those with no known schedule are declined.
void pin_recorded_algorithms(const JudgedBody& body, const std::string& gpu, Json& settings,
                             Substitution& substitution) {
  const Case config = parse_case(settings);
  std::map<std::string, Strings> pins;
  for (const auto& gemm : body.gemms) {
    const std::string& side = gemm.side;
    const std::string& algo = gemm.chosen;
    const auto pass = parse_word<Pass>(gemm.pass);
    const bool tf32 = config[kDtype] == DType::fp32 && config.on(parse_word<RunSide>(side), kTf32);
    if (known_schedule(algo, gpu, tf32 ? DType::tf32 : config[kDtype], gemm.k)) {
      pins[side].push_back(gemm_key(pass, gemm.m, gemm.n, gemm.k) + '@' + algo);
      continue;
    }
    const std::string tensor = (gemm.layer.empty() ? "" : gemm.layer + '.') + result_of(pass);
    substitution.declined[fmt::format("{} {}", side, tensor)] = algo;
    substitution.notes.push_back(fmt::format(
        "Declined the {} {}: the schedule of {} on the {} is not known.", side, tensor, algo, gpu));
  }
  settings = overlaid(settings, {{"algo", nullptr},
                                 {"unsharded.algo", joined(pins["unsharded"], ";")},
                                 {"sharded.algo", joined(pins["sharded"], ";")}});
}

Json settings_for_replay(const Report& report, const Json& overrides, Substitution& substitution) {
  Json recorded = normalise_settings(all_options(), report.config);
  for (const char* key : kLibraryKeys) recorded.erase(key);
  recorded.erase("device");
  Json settings = overlaid(overlaid(recorded, {{"remedies", "never"}}), overrides);
  const bool from_gpu = recorded.value("backend", "") == "cuda";
  if (from_gpu && !overrides.contains("backend") && !gpu_is_present()) {
    settings["backend"] =
        "sim:" + simulated_gpu_for_capability(
                     value_in(report.environment, "compute_capability").value_or("unknown"));
  }
  const Case config = parse_case(settings);
  if (from_gpu && backend_settings(config).simulated()) {
    const auto* judged = report.as<JudgedBody>();
    if (judged == nullptr)
      throw Unsupported(
          "an algos report can only be replayed on a GPU. Give a class's schedule to run --backend "
          "{} --algo",
          config[kBackend]);
    substitution.notes.emplace_back("Simulated: no GPU took part in this replay.");
    pin_recorded_algorithms(*judged, simulated_gpu_of(backend_settings(config)), settings,
                            substitution);
  }
  if (config[kCollective] != Collective::in_process && !current_launch()) {
    settings["collective"] = "in-process";
    substitution.notes.push_back(
        fmt::format("The report summed across ranks with {}. This replay did so in one process, "
                    "whose order may differ.",
                    word_for(config[kCollective])));
  }
  return settings;
}

// The report's OpenBLAS core, unless the user asks for another or this processor cannot run it.
BlasSetting blas_setting_for(const Report& report, Substitution& substitution) {
  BlasSetting setting = current_blas_setting();
  const std::string recorded = value_in(report.environment, "openblas_core").value_or(setting.core);
  if (recorded == setting.core) return setting;
  if (!user_chose_blas_core() && can_run_blas_core(recorded)) return {recorded, setting.threads};
  substitution.notes.push_back(fmt::format(
      "The report's OpenBLAS core is {}, and this replay's is {}: {}.", recorded, setting.core,
      user_chose_blas_core() ? "OPENBLAS_CORETYPE is set" : "that one is not available here"));
  return setting;
}

Report rerun(const Report& report, const Json& overrides, const Strings& files,
             Substitution& substitution) {
  const std::string& command = report.command;
  const Json& config = report.config;
  if (const auto* not_run = report.as<NotRunBody>())
    throw InputError("this case did not run, so it has no bits to compare: {}", not_run->message);
  if (command == "compare" && files.size() > 1) return compare_report(files, config);
  if (command == "check" && !files.empty())
    return config.contains("unsharded-files") ? check_captures(files, config)
                                              : check_files(files, config);
  const auto* algorithms = report.as<AlgorithmsBody>();
  const bool is_of_captures =
      algorithms != nullptr &&
      (algorithms->answers.empty() || !algorithms->answers.front().layers.empty());
  if ((command != "run" && command != "algos") || report.as<LogBody>() || is_of_captures)
    throw InputError("this {} report holds no results to replay", command);
  Json settings = settings_for_replay(report, overrides, substitution);
  if (settings.contains("inputs") && files.empty())
    throw InputError(
        "this report does not list the file of its --inputs, so it cannot be replayed");
  if (settings.contains("inputs")) settings["inputs"] = files.front();
  const ScopedBlasSetting blas(blas_setting_for(report, substitution));
  return command == "run" ? run_case(settings, {.brief = true}) : algos_report(settings, {});
}

}  // namespace

Report replay(const std::string& path, const Json& overrides, const Strings& files) {
  const Report before = read_one_report(path);
  Substitution substitution;
  Report now = rerun(before, overrides, locate_files(before, path, files), substitution);
  if (now.is_left_to_rank_0()) return now;
  std::map<std::string, ResultHashes> hashes_now;
  for (const auto& result : result_hashes(now)) hashes_now.emplace(result.name, result);
  // In a block, what follows a declined GEMM cannot be reproduced either.
  const auto* judged = before.as<JudgedBody>();
  const bool follows_declined =
      judged != nullptr && judged->layers && !substitution.declined.empty();
  std::set<std::string> seen;
  const auto compare = [&](const ResultHashes& result, const char* side,
                           std::string ResultHashes::* hash) {
    const auto again = hashes_now.find(result.name);
    const bool same = again != hashes_now.end() && again->second.*hash == result.*hash;
    const bool declined = (follows_declined && !same) ||
                          substitution.declined.contains(fmt::format("{} {}", side, result.name));
    const char* compared = same ? "same" : "changed";
    return *seen.insert(declined ? "declined" : compared).first;
  };
  ReplayBody body{.verdicts = {before.verdict, now.verdict},
                  .environments = differing_settings({before.environment, now.environment})};
  for (const auto& result : result_hashes(before))
    body.replayed.push_back({result.name, compare(result, "unsharded", &ResultHashes::unsharded),
                             compare(result, "sharded", &ResultHashes::sharded)});
  Report report = new_report("replay", Json::object(), now.environment);
  report.problem = now.problem;
  report.simulated = now.simulated.value_or(false);
  report.body = std::move(body);
  const Outcome unchanged = seen.contains("declined") ? Outcome::incomplete : Outcome::same;
  report.verdict = seen.contains("changed") ? Outcome::changed : unchanged;
  if (report.verdict == Outcome::incomplete) report.status = 3;
  add_notes(report, substitution.notes);
  return report;
}

}  // namespace shardiff
