#include "shardiff/study/replay.hpp"

#include <algorithm>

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
void pin_recorded_algorithms(const Json& report, const std::string& gpu, Json& settings,
                             Substitution& substitution) {
  const Case config = parse_case(settings);
  std::map<std::string, Strings> pins;
  for (const auto& gemm : report.value("gemms", Json::array())) {
    const std::string side = gemm.at("side");
    const std::string algo = gemm.at("chosen");
    const auto pass = parse_word<Pass>(plain_text(gemm.at("pass")));
    const bool tf32 = config[kDtype] == DType::fp32 && config.on(parse_word<RunSide>(side), kTf32);
    if (known_schedule(algo, gpu, tf32 ? DType::tf32 : config[kDtype], gemm.at("k"))) {
      pins[side].push_back(gemm_key(pass, gemm.at("m"), gemm.at("n"), gemm.at("k")) + '@' + algo);
      continue;
    }
    const std::string tensor =
        (gemm.contains("layer") ? plain_text(gemm["layer"]) + '.' : "") + result_of(pass);
    substitution.declined[fmt::format("{} {}", side, tensor)] = algo;
    substitution.notes.push_back(fmt::format(
        "Declined the {} {}: the schedule of {} on the {} is not known.", side, tensor, algo, gpu));
  }
  settings = overlaid(settings, {{"algo", nullptr},
                                 {"unsharded.algo", joined(pins["unsharded"], ";")},
                                 {"sharded.algo", joined(pins["sharded"], ";")}});
}

Json settings_for_replay(const Json& report, const Json& overrides, Substitution& substitution) {
  Json recorded = normalise_settings(all_options(), report.at("config"));
  for (const char* key : kLibraryKeys) recorded.erase(key);
  recorded.erase("device");
  Json settings = overlaid(overlaid(recorded, {{"remedies", "never"}}), overrides);
  const bool from_gpu = recorded.value("backend", "") == "cuda";
  if (from_gpu && !overrides.contains("backend") && !gpu_is_present()) {
    settings["backend"] =
        "sim:" + simulated_gpu_for_capability(
                     report.at("environment").value("compute_capability", "unknown"));
  }
  const Case config = parse_case(settings);
  if (from_gpu && backend_settings(config).simulated()) {
    if (report.at("command") == "algos")
      throw Unsupported(
          "an algos report can only be replayed on a GPU. Give a class's schedule to run --backend "
          "{} --algo",
          config[kBackend]);
    substitution.notes.emplace_back("Simulated: no GPU took part in this replay.");
    pin_recorded_algorithms(report, simulated_gpu_of(backend_settings(config)), settings,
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
BlasSetting blas_setting_for(const Json& report, Substitution& substitution) {
  BlasSetting setting = current_blas_setting();
  const std::string recorded = report.at("environment").value("openblas_core", setting.core);
  if (recorded == setting.core) return setting;
  if (!user_chose_blas_core() && can_run_blas_core(recorded)) return {recorded, setting.threads};
  substitution.notes.push_back(fmt::format(
      "The report's OpenBLAS core is {}, and this replay's is {}: {}.", recorded, setting.core,
      user_chose_blas_core() ? "OPENBLAS_CORETYPE is set" : "that one is not available here"));
  return setting;
}

Json rerun(const Json& report, const Json& overrides, const Strings& files,
           Substitution& substitution) {
  const std::string command = report.at("command");
  const Json& config = report.at("config");
  if (report.contains("message"))
    throw InputError("this case did not run, so it has no bits to compare: {}",
                     plain_text(report["message"]));
  if (command == "compare" && files.size() > 1) return compare_report(files, config);
  if (command == "check" && !files.empty())
    return config.contains("unsharded-files") ? check_captures(files, config)
                                              : check_files(files, config);
  if ((command != "run" && command != "algos") || report.contains("logs"))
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

Json replay(const std::string& path, const Json& overrides, const Strings& files) {
  const Json before = read_one_report(path);
  Substitution substitution;
  const Json now = rerun(before, overrides, locate_files(before, path, files), substitution);
  if (now.is_null()) return nullptr;
  std::map<std::string, ResultHashes> hashes_now;
  for (const auto& result : result_hashes(now)) hashes_now.emplace(result.name, result);
  Json report = new_report("replay", Json::object(), {});
  report.update({{"environment", now["environment"]},
                 {"problem", now["problem"]},
                 {"simulated", now.value("simulated", false)},
                 {"replayed", Json::array()}});
  std::map<std::string, Index> outcomes;
  for (const auto& result : result_hashes(before)) {
    const auto again = hashes_now.find(result.name);
    Json& entry = report["replayed"].emplace_back(Json{{"name", result.name}});
    for (const auto& [side, hash] :
         {std::pair{"unsharded", &ResultHashes::unsharded}, {"sharded", &ResultHashes::sharded}}) {
      const bool same = again != hashes_now.end() && again->second.*hash == result.*hash;
      // In a block, what follows a declined GEMM cannot be reproduced either.
      const bool follows_declined =
          before.contains("layers") && !substitution.declined.empty() && !same;
      std::string outcome = same ? "same" : "changed";
      if (follows_declined ||
          substitution.declined.contains(fmt::format("{} {}", side, result.name)))
        outcome = "declined";
      entry[side] = outcome;
      ++outcomes[outcome];
    }
  }
  const char* unchanged = outcomes.contains("declined") ? "incomplete" : "same";
  report.update(
      {{"verdict", outcomes.contains("changed") ? "changed" : unchanged},
       {"verdicts", {before.at("verdict"), now["verdict"]}},
       {"environments", differing_settings({before.at("environment"), now["environment"]})}});
  if (report["verdict"] == "incomplete") report["status"] = 3;
  add_notes(report, substitution.notes);
  return report;
}

}  // namespace shardiff
