#include "shardiff/ops/operator.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "kernel.hpp"
#include "parameters.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

const Option<Index> kPipeline{"pipeline", Topic::sharding, 1, "Pipeline stages among clip's ranks",
                              kRankLimits};

// Parameters are dealt to the pipeline stages in turn. A tied one is on the first and the last.
struct ClipGrid {
  MeshAxis stages;
  MeshAxis tensor;

  [[nodiscard]] bool holds(Index rank, const Parameter& parameter, Index position) const {
    const Index stage = stages.position(rank);
    return parameter.placement == Holding::tied ? stage == 0 || stage == stages.size - 1
                                                : stage == position % stages.size;
  }
  [[nodiscard]] bool counts(Index rank, Holding placement) const {
    if (placement == Holding::tied) return stages.position(rank) == 0;
    return placement != Holding::replica || tensor.position(rank) == 0;
  }
};

std::vector<Operand> clip_operands(const Case& c) {
  const double elements = parameter_elements(c);
  std::vector<Operand> operands;
  for (const auto& parameter : model_parameters(c)) {
    // Small replicated gradients are drawn larger, so that counting them twice shows.
    const double share = elements / 8 / static_cast<double>(element_count(parameter.shape));
    const double boost = parameter.placement == Holding::replica && c[kParameters].empty()
                             ? std::sqrt(std::max(share, 1.0))
                             : 1;
    operands.push_back({"grad." + parameter.name, parameter.shape, Operand::Kind::activation,
                        c[kDtype], c[kScale] * boost});
  }
  return operands;
}

Ranks execute_clip(Execution& run, const TensorMap& operands) {
  const Index stages = run.ranks() == 1 ? 1 : run[kPipeline];
  const Mesh mesh({{"pipeline", stages}, {"tensor", run.ranks() / stages}});
  const ClipGrid grid{mesh.axis("pipeline"), mesh.axis("tensor")};
  const Range hosted = run.group.hosted();
  Ranks ranks(hosted.size);
  std::map<std::string, Holding> placements;
  for (Index position = 0; const auto& parameter : model_parameters(run.config)) {
    placements[parameter.name] = parameter.placement;
    Tensor gradient = operands.at("grad." + parameter.name);
    // 384 fits in fp16, but its square overflows.
    if (position == 0 && plants(run.config, Cause::out_of_range))
      gradient = with_element(gradient, 0, 384);
    const int dim = parameter.placement == Holding::dim1 ? 1 : 0;
    for (Index rank = hosted.begin; rank < hosted.end(); ++rank) {
      if (!grid.holds(rank, parameter, position)) continue;
      const bool whole = parameter.placement == Holding::replica;
      ranks[rank - hosted.begin]["grad." + parameter.name] =
          whole ? gradient
                : slice(gradient, dim,
                        chunk(gradient.extent(dim), grid.tensor.size, grid.tensor.position(rank)));
    }
    ++position;
  }
  const auto counts = [&](Index rank, const std::string& name) {
    return grid.counts(rank, placements.at(name));
  };
  clip_gradients(run, ranks, run.group.everyone(), counts, run.reduction_dtype(DType::fp32));
  return ranks;
}

void settle_clip(Case& c) {
  if (c[kRanks] % c[kPipeline] != 0)
    throw InputError("--pipeline {} must divide --ranks {}", c[kPipeline], c[kRanks]);
  std::set<std::string> names;
  for (const auto& parameter : c[kParameters]) {
    if (!names.insert(parameter.name).second)
      throw InputError("--parameters names '{}' twice", parameter.name);
  }
}

Tensor fit_clip(Case& c, const TensorMap& given) {
  return fit_to_gradients(c, given, "grad.", false);
}

std::vector<Layer> clip_layers(const Case& c) { return {{.formula = clip_formula(c)}}; }

OperatorKernel::Cost clip_cost(const Case& c) {
  return {2.5 * parameter_elements(c), 100 * parameter_elements(c)};
}

}  // namespace

Operator clip_operator() {
  using enum Cause;
  const OperatorKernel kernel{
      .operands = clip_operands,
      .fit_to_inputs = fit_clip,
      .execute = execute_clip,
      .sizes_text =
          [](const Case& c) { return fmt::format("{:.0f} elements", parameter_elements(c)); },
      .cost = clip_cost,
      .settle = settle_clip,
      .remedies = clip_remedies,
      .faults = {{missing_reduction},
                 {wrong_scale},
                 {double_count},
                 {replicas_disagree},
                 {low_precision_reduction},
                 {out_of_range}},
      .sizes = {&kElements, &kRanks}};
  return {.name = "clip",
          .options =
              merged({{&kElements, &kParameters, &kPipeline}, clipping_options(), sum_options()}),
          .layers = clip_layers,
          .assumed = {&kMaxNorm, &kNormType},
          .kernel = kernel};
}

}  // namespace shardiff
