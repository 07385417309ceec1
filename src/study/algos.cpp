// The three GEMMs of one linear layer.
#include "shardiff/study/algos.hpp"

#include "gemm_split.hpp"
#include "shardiff/backend/worker/worker.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/progress.hpp"
#include "shardiff/ops/linear/settings.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/findings.hpp"
#include "shardiff/study/experiment.hpp"

namespace shardiff {
namespace {

// With the first shard, and the last if it is shorter.
GemmSplit split_of(const Case& config, Pass pass, const TensorMap& operands) {
  const bool row = is_row_parallel(config);
  auto ranges = chunks(row ? config[kIn] : config[kOut], config[kRanks]);
  std::erase_if(ranges, [](Range range) { return range.size == 0; });
  constexpr std::array kOfColumns{&GemmShard::n, &GemmShard::k, &GemmShard::m};
  constexpr std::array kOfRows{&GemmShard::k, &GemmShard::n, &GemmShard::n};
  GemmSplit split(config, pass, operands);
  split.shards.assign(ranges.back().size == ranges.front().size ? 1 : 2, split.whole());
  const auto cut = (row ? kOfRows : kOfColumns)[static_cast<std::size_t>(pass)];
  split.shards.back().*cut = ranges.back();
  split.shards.front().*cut = ranges.front();
  return split;
}

// The sharded size, padded so that each shard is a multiple of a tile.
std::string find_nearby_shape(const Experiment& experiment, Pass pass) {
  Case config = experiment.config();
  const bool row = is_row_parallel(config);
  const Option<Index>& size = row ? kIn : kOut;
  for (const Index tile : {8, 16, 64, 128}) {
    const Index padded_size = round_up(config[size], tile * config[kRanks]);
    if (padded_size == config[size] || !config[kInputs].empty()) continue;
    config.set(size, padded_size);
    try {
      if (split_of(config, pass,
                   make_operands(experiment.op().runnable().operands(config), config, {}))
              .defaults_agree(experiment.backend()))
        return fmt::format("--{} {}", size.key, padded_size);
    } catch (const WorkerLost&) {
      return "";  // a size that crashes is not suggested, and does not change the verdict
    }
  }
  return "";
}

}  // namespace

Report algos_report(const Json& settings, const AlgosRequest& request) {
  const Experiment experiment(overlaid({{"op", "column-linear"}, {"timeout", 10}}, settings),
                              make_isolated_backend);
  const Case& config = experiment.config();
  const bool has_limit = config[kBackend] == "cuda" && !request.exhaustive;
  const double seconds = request.budget.value_or(has_limit ? kSecondsForGemm : HUGE_VAL);
  if (!is_linear_layer(config))
    throw InputError("algos is for column-linear and row-linear, not {}", config[kOp]);
  const TensorMap operands =
      make_operands(experiment.op().runnable().operands(config), config, experiment.given());
  AlgorithmStudy study;
  const Progress progress;
  for (const Pass pass : {Pass::forward, Pass::grad_input, Pass::grad_weight}) {
    progress.update("trying algorithms for pass", static_cast<Index>(pass) + 1, 3);
    split_of(config, pass, operands)
        .study(
            experiment.backend(), {request.exhaustive, seconds},
            [&] { return find_nearby_shape(experiment, pass); }, study);
  }
  Report report = experiment.start_report("algos");
  sum_up_classes(study, report.simulated.value_or(false));
  add_algorithms(report, study).exhaustive = request.exhaustive;
  return report;
}

}  // namespace shardiff
