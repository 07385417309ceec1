// The faults of --inject that every operator plants in the same way.

#include <algorithm>

#include "shardiff/ops/execution.hpp"

namespace shardiff {

bool Execution::injects(Cause cause) const {
  return fault_ && fault_->cause == cause && layer == fault_->layer;
}

double Execution::fault_size(double usual) const {
  return config[kInject].value_or(Injection{}).amount.value_or(usual);
}

Index Execution::shard_held_by(Index rank) const {
  if (injects(Cause::shard_order) && ranks() > 1 && rank < 2) return 1 - rank;
  return injects(Cause::duplicate_shard) && rank == 1 ? 0 : rank;
}

Tensor Execution::loaded_weight(const Tensor& weight) const {
  if (!injects(Cause::inputs_differ)) return weight;
  // As if one side had taken a large optimizer step.
  const RandomStream stream(config[kSeed], "stale weight");
  return Tensor::generate(config[kDtype], weight.shape(),
                          [&](Index begin, Index count, float* out) {
                            weight.read(begin, count, out);
                            for (Index i = 0; i < count; ++i)
                              out[i] *= stream.below(2, begin + i) == 0 ? 0.75F : 1.25F;
                          });
}

PerRank Execution::delivered(PerRank results) const {
  if (!fault_) return results;
  const auto factor =
      static_cast<float>(fault_size(1 / static_cast<double>(std::max<Index>(ranks(), 2))));
  return each_rank([&](Index slot, Index rank) {
    const Tensor& result = results[slot];
    if (injects(Cause::wrong_scale)) return scaled(result, factor, result.dtype()).in_memory();
    if (!injects(Cause::replicas_disagree) || rank != 1 || result.size() == 0) return result;
    const double nudged = (result.at(0) * (1 + (2 * unit_roundoff(result.dtype())))) +
                          smallest_normal(result.dtype());
    return with_element(result, 0, static_cast<float>(nudged));
  });
}

Tensor Execution::kernel_operand(const Tensor& operand) const {
  if (!injects(Cause::low_precision_operands)) return operand;
  const DType narrower =
      config[kDtype] == DType::bf16 || config[kDtype] == DType::fp16 ? DType::e4m3 : DType::bf16;
  return converted(after_cast(operand, {is_fp8(config[kDtype]) ? DType::e5m2 : narrower}),
                   operand.dtype());
}

DType Execution::reduction_dtype(DType usual) const {
  if (injects(Cause::low_precision_reduction))
    return usual == DType::bf16 ? DType::e4m3 : DType::bf16;
  return (*this)[kInvariant] ? usual : (*this)[kReduceDtype].value_or(usual);
}

}  // namespace shardiff
