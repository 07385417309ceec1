#include "shardiff/study/experiment.hpp"

#include "shardiff/backend/cuda/cuda_backend.hpp"
#include "shardiff/collective/launcher.hpp"
#include "shardiff/config/settings.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/numeric/buffer.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/progress.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/study/source_files.hpp"

namespace shardiff {
namespace {

TensorMap given_tensors(const Json& settings) {
  const std::string path = plain_text(settings.value("inputs", Json("")));
  return path.empty() ? TensorMap{} : read_tensor_file(path).tensors;
}

// The file gives the sizes, and the dtype unless the settings do.
void fit_to_inputs(Case& config, const Json& settings, const TensorMap& given) {
  const Case asked = config;
  const DType dtype = find_operator(config.op).fit_to_inputs(config, given).dtype();
  if (!settings.contains("dtype")) {
    if (!is_float(dtype) || dtype == DType::fp64)
      throw InputError("--inputs is in {}: say what to round it to with --dtype", name_of(dtype));
    config.dtype = dtype;
  }
  for (const auto& [key, size] : {std::pair{"tokens", &Case::tokens},
                                  {"in", &Case::in},
                                  {"out", &Case::out},
                                  {"hidden", &Case::hidden}}) {
    if (settings.contains(key) && asked.*size != config.*size) {
      throw InputError("--{} is {}, and --inputs has {}: leave the flag out", key, asked.*size,
                       config.*size);
    }
  }
}

Case resolved_case(const Json& settings, const TensorMap& given) {
  Case config = parse_case(settings);
  config.op = find_operator(config.op).name;
  if (!config.inputs.empty()) fit_to_inputs(config, settings, given);
  const auto launch = launch_of(config);
  if (launch && settings.contains("ranks") && config.ranks != launch->ranks) {
    throw InputError("--ranks is {}, and {} processes were started: make them equal", config.ranks,
                     launch->ranks);
  }
  if (launch) config.ranks = launch->ranks;
  if (config.op == "grad-sync" && !config.shard_size) config.shard_size = config.ranks;
  validate_case(config);
  if (config.collective == Collective::nccl) {
    config.backend = "cuda";
    if (launch) config.device = (config.device + launch->local_rank) % gpu_count();
  }
  if (config.trials > 1 && !config.inputs.empty())
    throw InputError("--trials draws new operands for each seed, so it cannot take --inputs");
  return config;
}

SideHints hints_for(const Execution& run) {
  SideHints hints;
  for (const auto& gemm : run.gemms) {
    const std::string prefix = gemm.layer.empty() ? "" : gemm.layer + '.';
    const std::string tensor = prefix + result_of(gemm.pass);
    if (gemm.algorithm.narrow_partials) hints.roundings[tensor] = gemm.algorithm.splits;
    if (run.kernel.gemm.schedule.accumulate != DType::fp32)
      hints.narrow_accumulator[tensor] = run.kernel.gemm.schedule.accumulate;
    if (gemm.pass != Pass::grad_weight || run.kernel.micro_batches == 1) continue;
    hints.roundings[tensor] =
        (gemm.algorithm.narrow_partials ? gemm.algorithm.splits : 0) + run.kernel.micro_batches;
    hints.roundings[prefix + "grad_bias"] = run.kernel.micro_batches;
  }
  return hints;
}

}  // namespace

Experiment::Experiment(const Json& settings, std::unique_ptr<Backend> (*backend_for)(const Case&))
    : given_(given_tensors(settings)),
      config_(resolved_case(settings, given_)),
      op_(find_operator(config_.op)),
      backend_(backend_for(config_)),
      group_(make_group(config_)) {
  config_.backend = backend_->name();
  if (!reports()) silence_progress();
}

Experiment::Run Experiment::execute(const Case& variant) const {
  const Progress progress;
  const ScopedScratchReuse reuse;
  const TensorMap operands = make_operands(op_.operands(variant), variant, given_);
  progress.update("computing side", 1, 2);
  Execution sharded(variant, true, *backend_, *group_);
  auto ranks = group_->collect(op_.execute(sharded, operands));
  if (!reports()) return {};

  progress.update("computing side", 2, 2);
  const auto alone = make_local_group(1);
  Execution unsharded(variant, false, *backend_, *alone);
  Evidence evidence{.stages = op_.stages(variant),
                    .full = op_.execute(unsharded, operands).front(),
                    .ranks = std::move(ranks),
                    .layouts = op_.layouts(variant),
                    .unsharded = hints_for(unsharded),
                    .sharded = hints_for(sharded),
                    .bias_differs = variant.sharded.bias != variant.unsharded.bias,
                    .layered = op_.layered};
  if (variant.op == "grad-sync") {
    // Gradients cross the wire times the loss scale, so that is where they can underflow.
    evidence.sharded.underflow =
        smallest_normal(storage_of(variant.dtype)) / variant.constants.loss_scale;
    for (const auto& [name, tensor] : evidence.full)
      evidence.sharded.roundings[name] = variant.sharded.micro_batches - 1;
  }
  return {std::move(evidence), unsharded.gemms, sharded.gemms};
}

Json Experiment::start_report(std::string_view command) const {
  Environment facts{{"backend", backend_->name()}};
  for (const auto& part : {backend_->environment(), group_->environment()})
    facts.insert(facts.end(), part.begin(), part.end());
  Json report = new_report(command, settings_of(config_), facts);
  const std::string out = result_dtype(config_) == storage_of(config_.dtype)
                              ? ""
                              : fmt::format(" -> {}", name_of(result_dtype(config_)));
  report["problem"] = fmt::format("{}  {}  {}{}  {}", op_.name, op_.sizes(config_),
                                  name_of(config_.dtype), out, counted(config_.ranks, "rank"));
  report["simulated"] = config_.simulated();
  if (!config_.inputs.empty()) add_files(report, {config_.inputs});
  return report;
}

}  // namespace shardiff
