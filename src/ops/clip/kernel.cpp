#include "kernel.hpp"

#include <algorithm>
#include <cmath>

#include "shardiff/ops/clip/formula.hpp"

namespace shardiff {
namespace {

float root_of(NormType type, float power) {
  return type == NormType::two ? std::sqrt(power) : power;
}
float power_of(NormType type, float norm) { return type == NormType::two ? norm * norm : norm; }

// Chunks of 65,536 in the kernel's order, then the chunks from first to last.
float tensor_power(Execution& run, const Tensor& gradient) {
  const NormType type = run[kNormType];
  const Tensor column = gradient.reshaped({gradient.size(), 1});
  std::vector<float> totals(ceil_div(gradient.size(), kClipChunk));
  run.backend.for_each_batch(gradient.size(), 1, kClipChunk, [&](Range batch) {
    const auto x = read_rows(column, batch);
    run.backend.launch(ChunkPowers{
        span_of(x),
        output_span(totals, {batch.begin / kClipChunk, ceil_div(batch.size, kClipChunk)}), type,
        run.square_dtype()});
  });
  float total = 0;
  for (const float part : totals) total = combine_powers(type, total, part);
  return total;
}

// PyTorch takes each tensor's norm in the gradient's dtype; Megatron one fp32 norm of them all.
float rank_norm(Execution& run, const TensorMap& tensors, Index rank, const Counts& counts) {
  const NormType type = run[kNormType];
  float total = 0;
  for (const auto& name : names_after("grad.", tensors)) {
    if (!counts(rank, name) && !run.injects(Cause::double_count) &&
        !run.injects(Cause::missing_reduction))
      continue;
    const Tensor& gradient = tensors.at("grad." + name);
    float power = tensor_power(run, gradient);
    if (run[kClipStyle] == ClipStyle::torch)
      power = power_of(type, round_to(root_of(type, power), gradient.dtype()));
    total = combine_powers(type, total, power);
  }
  return root_of(type, round_to(total, run.square_dtype()));
}

PerRank norm_over_group(Execution& run, const PerRank& norms, const MeshAxis& axis, DType wire) {
  if (axis.size == 1 || run.injects(Cause::missing_reduction)) return norms;
  const NormType type = run[kNormType];
  const auto transformed = [&](const PerRank& values, float (*change)(NormType, float),
                               DType dtype) {
    return run.each_rank([&](Index slot, Index) {
      float total = 0;
      for (const float value : values[slot].floats()) total = combine_powers(type, total, value);
      return Tensor::from(dtype, {}, {change(type, total)});
    });
  };
  if (type == NormType::infinity)
    return transformed(run.group.all_gather(norms, axis), root_of, DType::fp32);

  return transformed(run.group.all_reduce(transformed(norms, power_of, wire), {axis, run[kOrder]}),
                     root_of, DType::fp32);
}

float clip_coefficient(const Execution& run, const Tensor& total) {
  const double max_norm = run[kMaxNorm];
  if (run[kClipStyle] == ClipStyle::megatron) {
    const double coefficient = max_norm / (total.at(0) + 1e-6);
    return coefficient < 1 ? static_cast<float>(coefficient) : 1.0F;
  }
  const DType dtype = total.dtype();
  const float reciprocal =
      round_to(1.0F / round_to(static_cast<float>(total.at(0)) + 1e-6F, dtype), dtype);
  return std::min(round_to(reciprocal * static_cast<float>(max_norm), dtype), 1.0F);
}

Tensor scaled_gradient(Execution& run, const Tensor& gradient, float factor) {
  const Tensor column = gradient.reshaped({gradient.size(), 1});
  const TensorBuilder result(gradient.dtype(), gradient.shape());
  run.backend.for_each_batch(gradient.size(), 1, kClipChunk, [&](Range batch) {
    auto values = read_rows(column, batch);
    run.backend.launch(ScaleValues{output_span(values), factor});
    result.write(batch.begin, batch.size, values.data());
  });
  return result.finish();
}

}  // namespace

void clip_gradients(Execution& run, Ranks& ranks, const MeshAxis& axis, const Counts& counts,
                    DType wire) {
  const PerRank own = run.each_rank([&](Index slot, Index rank) {
    return Tensor::from(DType::fp32, {}, {rank_norm(run, ranks[slot], rank, counts)});
  });
  const bool wide = run[kClipStyle] == ClipStyle::megatron;
  const DType dtype = wide ? DType::fp32 : run[kMainGrad].value_or(storage_of(run[kDtype]));
  const PerRank totals = run.delivered(converted(norm_over_group(run, own, axis, wire), dtype));
  store(ranks, "total_norm", totals);
  for (std::size_t slot = 0; slot < ranks.size(); ++slot) {
    const float coefficient = clip_coefficient(run, totals[slot]);
    for (const auto& name : names_after("grad.", ranks[slot])) {
      ranks[slot]["clipped." + name] =
          scaled_gradient(run, ranks[slot].at("grad." + name), coefficient);
    }
  }
}

FormulaPointer clip_formula(const Case& config) {
  return shared_formula(ClipFormula(config[kMaxNorm], config[kNormType]));
}

std::vector<Json> clip_remedies(const Case& /*config*/) {
  return std::vector<Json>(1,
                           {{"clip", "megatron"}, {"main-grad", "fp32"}, {"reduce-dtype", "fp32"}});
}

}  // namespace shardiff
