#include "shardiff/ops/operator.hpp"

#include <algorithm>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/memory.hpp"

namespace shardiff {
namespace {

void validate_dtypes(const Case& config, const Operator& op) {
  if (std::ranges::count(op.options, &kOutDtype) == 0 &&
      (is_fp8(config[kDtype]) || config[kOutDtype].value_or(config[kDtype]) != config[kDtype])) {
    throw InputError(
        "fp8 and --out-dtype are for column-linear and row-linear: give {} one of fp32, tf32, fp16 "
        "and bf16",
        op.name);
  }
  for (const RunSide side : kRunSides) {
    const DType accumulator = config.on(side, kAccumulate);
    if (accumulator != DType::fp32 && !is_16_bit(accumulator))
      throw InputError("--accumulate must be fp32, fp16 or bf16");
    if (config.on(side, kMainGrad) == DType::tf32 || config.on(side, kReduceDtype) == DType::tf32) {
      throw InputError(
          "nothing is stored in tf32: give --main-grad and --reduce-dtype another dtype");
    }
  }
}

void validate_injection(const Case& config, const Operator& op) {
  const auto& injection = config[kInject];
  if (!injection) return;
  const auto& faults = op.runnable().faults;
  if (std::ranges::count(faults, injection->cause, &Fault::cause) == 0) {
    Strings names;
    for (const Fault& fault : faults) names.push_back(word_for(fault.cause));
    throw InputError("{} cannot have the fault {}. --inject takes {}", op.name,
                     word_for(injection->cause), joined(names, ", "));
  }
  constexpr std::array kBetweenRanks{Cause::missing_reduction, Cause::bias_per_rank,
                                     Cause::shard_order,       Cause::duplicate_shard,
                                     Cause::local_statistics,  Cause::double_count,
                                     Cause::replicas_disagree, Cause::low_precision_reduction};
  if (config[kRanks] == 1 && std::ranges::count(kBetweenRanks, injection->cause) > 0) {
    throw InputError("--inject {} needs two or more --ranks", word_for(injection->cause));
  }
}

}  // namespace

const OperatorKernel& Operator::runnable() const {
  if (!kernel)
    throw InputError("{0} has no kernel to run. Give your own results to check {0}", name);
  return *kernel;
}

Case settled_case(const Operator& op, Case config) {
  // The sides share the operands, and each keeps its own results.
  const auto width =
      static_cast<double>(std::max(bytes_of(config[kDtype]), bytes_of(result_dtype(config))));
  const OperatorKernel::Cost cost = op.runnable().cost(config);
  require_memory(cost.elements * ((1.5 * width) + cost.scratch_bytes), "this problem");
  if (config[kCollective] == Collective::nccl && config[kBackend] != "auto" &&
      config[kBackend] != "cuda")
    throw InputError("--collective nccl needs --backend cuda");
  validate_dtypes(config, op);
  validate_injection(config, op);
  op.runnable().settle(config);
  return config;
}

SideRun run_side(const Operator& op, const Case& config, RunSide side, Backend& backend,
                 Group& group, const TensorMap& operands) {
  const OperatorKernel& kernel = op.runnable();
  Execution run(config, side, backend, group);
  for (const Fault& fault : kernel.faults) {
    if (side == RunSide::sharded && plants(config, fault.cause)) run.plant(fault);
  }
  Ranks ranks = kernel.execute(run, operands);
  SideHints hints = kernel.hints ? kernel.hints(run, ranks.front()) : SideHints{};
  return {std::move(ranks), std::move(run.gemms), std::move(hints)};
}

}  // namespace shardiff
