#include "shardiff/ops/clip.hpp"

#include <bit>
#include <cmath>

#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

float root_of(NormType type, float power) {
  return type == NormType::two ? std::sqrt(power) : power;
}
float power_of(NormType type, float norm) { return type == NormType::two ? norm * norm : norm; }

// Chunks of 65,536 in the kernel's order, then the chunks from first to last.
float tensor_power(Execution& run, const Tensor& gradient) {
  const NormType type = run.config.constants.norm_type;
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
  const NormType type = run.config.constants.norm_type;
  float total = 0;
  for (const auto& name : names_after("grad.", tensors)) {
    if (!counts(rank, name) && !run.injects(Cause::double_count) &&
        !run.injects(Cause::missing_reduction))
      continue;
    const Tensor& gradient = tensors.at("grad." + name);
    float power = tensor_power(run, gradient);
    if (run.kernel.clip == ClipStyle::torch)
      power = power_of(type, round_to(root_of(type, power), gradient.dtype()));
    total = combine_powers(type, total, power);
  }
  return root_of(type, round_to(total, run.square_dtype()));
}

PerRank norm_over_team(Execution& run, const PerRank& norms, Teams teams) {
  if (teams.size == 1 || run.injects(Cause::missing_reduction)) return norms;
  const NormType type = run.config.constants.norm_type;
  const auto transformed = [&](const PerRank& values, float (*change)(NormType, float),
                               DType dtype) {
    return run.each_rank([&](Index slot, Index) {
      float total = 0;
      for (const float value : values[slot].floats()) total = combine_powers(type, total, value);
      return Tensor::from(dtype, {}, {change(type, total)});
    });
  };
  if (type == NormType::infinity)
    return transformed(run.group.all_gather(norms, teams), root_of, DType::fp32);
  const DType wire = run.config.op == "clip" ? run.reduction_dtype(DType::fp32) : DType::fp32;
  return transformed(
      run.group.all_reduce(transformed(norms, power_of, wire), {teams, run.kernel.order}), root_of,
      DType::fp32);
}

float clip_coefficient(const Execution& run, const Tensor& total) {
  const double max_norm = run.config.constants.max_norm;
  if (run.kernel.clip == ClipStyle::megatron) {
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

// Parameters are dealt to the pipeline stages in turn. A tied one is on the first and the last.
struct ClipGrid {
  Index stages;
  Index width;  // tensor-parallel ranks in a stage

  [[nodiscard]] bool holds(Index rank, const Parameter& parameter, Index position) const {
    const Index stage = rank / width;
    return parameter.placement == Placement::tied ? stage == 0 || stage == stages - 1
                                                  : stage == position % stages;
  }
  [[nodiscard]] bool counts(Index rank, Placement placement) const {
    if (placement == Placement::tied) return rank < width;
    return placement != Placement::replica || rank % width == 0;
  }
};

std::vector<Operand> clip_operands(const Case& c) {
  const double elements = parameter_elements(c);
  std::vector<Operand> operands;
  for (const auto& parameter : model_parameters(c)) {
    // Small replicated gradients are drawn larger, so that counting them twice shows.
    const double share = elements / 8 / static_cast<double>(element_count(parameter.shape));
    const double boost = parameter.placement == Placement::replica && c.parameters.empty()
                             ? std::sqrt(std::max(share, 1.0))
                             : 1;
    operands.push_back({"grad." + parameter.name, parameter.shape, Operand::Kind::activation,
                        c.dtype, c.scale * boost});
  }
  return operands;
}

Ranks execute_clip(Execution& run, const TensorMap& operands) {
  const Index stages = run.ranks() == 1 ? 1 : run.config.pipeline;
  const ClipGrid grid{stages, run.ranks() / stages};
  const Range hosted = run.group.hosted();
  Ranks ranks(hosted.size);
  std::map<std::string, Placement> placements;
  for (Index position = 0; const auto& parameter : model_parameters(run.config)) {
    placements[parameter.name] = parameter.placement;
    Tensor gradient = operands.at("grad." + parameter.name);
    // An ordinary fp16 number whose square is not one.
    if (position == 0 && run.config.inject && run.config.inject->cause == Cause::out_of_range)
      gradient = with_element(gradient, 0, 384);
    const int dim = parameter.placement == Placement::dim1 ? 1 : 0;
    for (Index rank = hosted.begin; rank < hosted.end(); ++rank) {
      if (!grid.holds(rank, parameter, position)) continue;
      const bool whole = parameter.placement == Placement::replica;
      ranks[rank - hosted.begin]["grad." + parameter.name] =
          whole ? gradient
                : slice(gradient, dim, chunk(gradient.extent(dim), grid.width, rank % grid.width));
    }
    ++position;
  }
  clip_gradients(run, ranks, run.group.everyone(), [&](Index rank, const std::string& name) {
    return grid.counts(rank, placements.at(name));
  });
  return ranks;
}

void validate_clip(const Case& c) {
  if (c.ranks % c.pipeline != 0)
    throw InputError("--pipeline {} must divide --ranks {}", c.pipeline, c.ranks);
  std::set<std::string> names;
  for (const auto& parameter : c.parameters) {
    if (!names.insert(parameter.name).second)
      throw InputError("--parameters names '{}' twice", parameter.name);
  }
}

}  // namespace

void clip_gradients(Execution& run, Ranks& ranks, Teams teams, const Counts& counts) {
  const PerRank own = run.each_rank([&](Index slot, Index rank) {
    return Tensor::from(DType::fp32, {}, {rank_norm(run, ranks[slot], rank, counts)});
  });
  const bool wide = run.kernel.clip == ClipStyle::megatron;
  const DType dtype =
      wide ? DType::fp32 : run.kernel.main_grad.value_or(storage_of(run.config.dtype));
  const PerRank totals = run.delivered(converted(norm_over_team(run, own, teams), dtype));
  store(ranks, "total_norm", totals);
  for (std::size_t slot = 0; slot < ranks.size(); ++slot) {
    const float coefficient = clip_coefficient(run, totals[slot]);
    for (const auto& name : names_after("grad.", ranks[slot])) {
      ranks[slot]["clipped." + name] =
          scaled_gradient(run, ranks[slot].at("grad." + name), coefficient);
    }
  }
}

std::vector<Parameter> model_parameters(const Case& config) {
  if (!config.parameters.empty()) return config.parameters;
  const Index width = std::clamp<Index>(
      static_cast<Index>(std::bit_floor(
          static_cast<std::uint64_t>(std::sqrt(static_cast<double>(config.elements))))) /
          2,
      1, 4096);
  const Index rows = (config.elements - width) / width / 3;
  std::vector<Parameter> parameters{{"norm.weight", {width}, Placement::replica}};
  if (rows > 0) {
    parameters.push_back({"up.weight", {rows, width}, Placement::dim0});
    parameters.push_back({"down.weight", {width, rows}, Placement::dim1});
    parameters.push_back({"embedding.weight", {rows, width}, Placement::tied});
  }
  if (const Index rest = config.elements - width - (3 * rows * width); rest > 0)
    parameters.push_back({"up.bias", {rest}, Placement::dim0});
  return parameters;
}

double parameter_elements(const Case& config) {
  double elements = 0;
  for (const auto& parameter : model_parameters(config))
    elements += static_cast<double>(element_count(parameter.shape));
  return elements;
}

Operator clip_operator() {
  using enum Cause;
  return {"clip",
          clip_operands,
          execute_clip,
          [](const Case& c) { return std::vector<Stage>{{"", "", &kClipFormula, c.constants}}; },
          [](const Case& c) { return fmt::format("{:.0f} elements", parameter_elements(c)); },
          [](const Case& c) {
            return Operator::Cost{2.5 * parameter_elements(c), 100 * parameter_elements(c)};
          },
          {missing_reduction, wrong_scale, double_count, replicas_disagree, low_precision_reduction,
           out_of_range},
          validate_clip};
}

}  // namespace shardiff
