#include "shardiff/study/experiment.hpp"

#include "shardiff/backend/cuda/cuda_backend.hpp"
#include "shardiff/collective/launcher.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/numeric/buffer.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/progress.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/study/source_files.hpp"

namespace shardiff {
namespace {

TensorMap given_tensors(const Json& settings) {
  const std::string path = plain_text(settings.value("inputs", Json("")));
  return path.empty() ? TensorMap{} : read_tensor_file(path).tensors;
}

// The file gives the sizes, and the dtype unless the settings do.
void fit_to_inputs(const Operator& op, Case& config, const TensorMap& given) {
  const DType dtype = op.runnable().fit_to_inputs(config, given).dtype();
  if (config.has(kDtype)) return;
  if (!is_float(dtype) || dtype == DType::fp64)
    throw InputError("--inputs is in {}: say what to round it to with --dtype", name_of(dtype));
  config.set(kDtype, dtype);
}

Case resolved_case(const Json& settings, const TensorMap& given) {
  Case config = parse_case(settings);
  const Operator& op = find_operator(config[kOp]);
  if (!config[kInputs].empty()) fit_to_inputs(op, config, given);
  const auto launch = launch_of(config[kCollective]);
  if (launch && settings.contains("ranks") && config[kRanks] != launch->ranks) {
    throw InputError("--ranks is {}, and {} processes were started: make them equal",
                     config[kRanks], launch->ranks);
  }
  if (launch) config.set(kRanks, launch->ranks);
  config = settled_case(op, config);
  if (config[kCollective] == Collective::nccl) {
    config.set(kBackend, "cuda");
    if (launch) config.set(kDevice, (config[kDevice] + launch->local_rank) % gpu_count());
  }
  if (config[kTrials] > 1 && !config[kInputs].empty())
    throw InputError("--trials draws new operands for each seed, so it cannot take --inputs");
  return config;
}

}  // namespace

Experiment::Experiment(const Json& settings,
                       std::unique_ptr<Backend> (*backend_for)(const BackendSettings&))
    : given_(given_tensors(settings)),
      config_(resolved_case(settings, given_)),
      op_(find_operator(config_[kOp])),
      backend_(backend_for(backend_settings(config_))),
      group_(make_group(config_[kCollective], config_[kRanks], backend_settings(config_))) {
  config_.set(kBackend, backend_->name());
  if (!reports()) silence_progress();
}

Experiment::Run Experiment::execute(const Case& variant) const {
  const Progress progress;
  const ScopedScratchReuse reuse;
  const TensorMap operands = make_operands(op_.runnable().operands(variant), variant, given_);
  progress.update("computing side", 1, 2);
  SideRun sharded = run_side(op_, variant, RunSide::sharded, *backend_, *group_, operands);
  auto ranks = group_->collect(std::move(sharded.ranks));
  if (!reports()) return {};

  progress.update("computing side", 2, 2);
  const auto alone = make_local_group(1);
  SideRun unsharded = run_side(op_, variant, RunSide::unsharded, *backend_, *alone, operands);
  return {{.layers = op_.layers(variant),
           .full = std::move(unsharded.ranks.front()),
           .ranks = std::move(ranks),
           .layouts = op_.layouts(variant),
           .unsharded = unsharded.hints,
           .sharded = sharded.hints,
           .chain = op_.chain},
          unsharded.gemms,
          sharded.gemms};
}

Report Experiment::start_report(std::string_view command) const {
  Environment facts{{"backend", backend_->name()}};
  for (const auto& part : {backend_->environment(), group_->environment()})
    facts.insert(facts.end(), part.begin(), part.end());
  Report report = new_report(command, settings_of(config_), facts);
  const std::string out = result_dtype(config_) == storage_of(config_[kDtype])
                              ? ""
                              : fmt::format(" -> {}", name_of(result_dtype(config_)));
  report.problem = fmt::format("{}  {}  {}{}  {}", op_.name, op_.runnable().sizes_text(config_),
                               name_of(config_[kDtype]), out, counted(config_[kRanks], "rank"));
  report.simulated = backend_settings(config_).simulated();
  if (!config_[kInputs].empty()) add_files(report, {config_[kInputs]});
  return report;
}

}  // namespace shardiff
