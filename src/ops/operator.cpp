#include "shardiff/ops/operator.hpp"

#include <algorithm>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/memory.hpp"

namespace shardiff {
namespace {

const std::vector<Operator>& operators() {
  static const std::vector<Operator> table{
      column_linear_operator(), row_linear_operator(), layernorm_operator(), rmsnorm_operator(),
      clip_operator(),          grad_sync_operator(),  block_operator()};
  return table;
}

void validate_dtypes(const Case& config, const Operator& op) {
  if (!op.linear &&
      (is_fp8(config.dtype) || config.out_dtype.value_or(config.dtype) != config.dtype)) {
    throw InputError(
        "fp8 and --out-dtype are for column-linear and row-linear: give {} one of fp32, tf32, fp16 "
        "and bf16",
        op.name);
  }
  for (const auto* kernel : {&config.unsharded, &config.sharded}) {
    const DType accumulator = kernel->gemm.schedule.accumulate;
    if (accumulator != DType::fp32 && !is_16_bit(accumulator))
      throw InputError("--accumulate must be fp32, fp16 or bf16");
    if (kernel->main_grad == DType::tf32 || kernel->reduce_dtype == DType::tf32) {
      throw InputError(
          "nothing is stored in tf32: give --main-grad and --reduce-dtype another dtype");
    }
  }
}

void validate_injection(const Case& config, const Operator& op) {
  if (!config.inject) return;
  if (std::ranges::count(op.faults, config.inject->cause) == 0) {
    Strings names;
    for (const Cause cause : op.faults) names.push_back(word_for(cause));
    throw InputError("{} cannot have the fault {}. --inject takes {}", op.name,
                     word_for(config.inject->cause), joined(names, ", "));
  }
  constexpr std::array kBetweenRanks{Cause::missing_reduction, Cause::bias_per_rank,
                                     Cause::shard_order,       Cause::duplicate_shard,
                                     Cause::local_statistics,  Cause::double_count,
                                     Cause::replicas_disagree, Cause::low_precision_reduction};
  if (config.ranks == 1 && std::ranges::count(kBetweenRanks, config.inject->cause) > 0) {
    throw InputError("--inject {} needs two or more --ranks", word_for(config.inject->cause));
  }
}

}  // namespace

Strings operator_names() {
  Strings names;
  for (const auto& op : operators()) names.emplace_back(op.name);
  return names;
}

const Operator& find_operator(const std::string& name) {
  if (name.empty())
    throw InputError("no operator is named: give one of {}", joined(operator_names(), ", "));
  try {
    return operators()[choose_word(name, operator_names())];
  } catch (const InputError& error) {
    throw InputError("unknown operator: {}", error.what());
  }
}

void validate_case(const Case& config) {
  const Operator& op = find_operator(config.op);
  // Operands once and results twice, and the fp32 copies that a kernel works on.
  const auto width =
      static_cast<double>(std::max(bytes_of(config.dtype), bytes_of(result_dtype(config))));
  const double copies = op.layered || op.linear ? 3 : 0;
  require_memory(op.cost(config).elements * ((1.5 * width) + copies), "this problem");
  if (config.collective == Collective::nccl && config.backend != "auto" && config.backend != "cuda")
    throw InputError("--collective nccl needs --backend cuda");
  validate_dtypes(config, op);
  validate_injection(config, op);
  if ((config.unsharded.bias == BiasMode::none) != (config.sharded.bias == BiasMode::none)) {
    throw InputError(
        "--bias none on one side only would compare two different layers: set it for both");
  }
  op.validate(config);
}

}  // namespace shardiff
