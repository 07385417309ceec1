#include <algorithm>
#include <array>

#include "layer.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

NormKind norm_kind(const Case& c) { return parse_word<NormKind>(c[kOp]); }

// Local statistics are a fault only where rows are split.
NormSplit norm_split(const Case& c) {
  return plants(c, Cause::local_statistics) ? NormSplit::hidden : c[kNormSplit];
}

std::vector<Operand> norm_operands(const Case& c) {
  auto operands = norm_parameters(c, "", norm_kind(c));
  operands.push_back(
      {"input", {c[kTokens], c[kHidden]}, Operand::Kind::activation, c[kDtype], c[kScale]});
  operands.push_back({.name = "grad_output",
                      .shape = {c[kTokens], c[kHidden]},
                      .kind = Operand::Kind::gradient,
                      .dtype = c[kDtype],
                      .density = 96 / static_cast<double>(c[kTokens])});
  return operands;
}

Ranks execute_norm(Execution& run, const TensorMap& operands) {
  const Case& c = run.config;
  Tensor input = operands.at("input");
  // 384 fits in fp16, but its square overflows.
  if (plants(c, Cause::out_of_range)) input = with_element(input, 0, 384);
  const int dim = norm_split(c) == NormSplit::tokens ? 0 : 1;
  NormLayer layer(run, norm_kind(c), norm_split(c), operands.at("weight"),
                  find_tensor(operands, "bias"));
  layer.forward(run.shard(input, dim));
  layer.backward(run.shard(operands.at("grad_output"), dim));
  return layer.tensors;
}

void settle_norm(Case& c) {
  constexpr std::array kInGradientSums{Cause::missing_reduction, Cause::low_precision_reduction,
                                       Cause::replicas_disagree};
  const auto& injection = c[kInject];
  if (injection && c[kNormSplit] == NormSplit::hidden &&
      std::ranges::count(kInGradientSums, injection->cause) > 0) {
    throw InputError("--inject {} needs --split tokens", word_for(injection->cause));
  }
}

std::vector<Layer> norm_layers(const Case& c) {
  return {{.formula = norm_formula(c, norm_kind(c)), .usual_split = kTokenAxis}};
}

OperatorKernel::Cost norm_cost(const Case& c) {
  const double size = static_cast<double>(c[kTokens]) * static_cast<double>(c[kHidden]);
  return {4 * size, 200 * size};
}

Operator norm_operator(std::string_view name) {
  using enum Cause;
  const OperatorKernel kernel{
      .operands = norm_operands,
      .fit_to_inputs = [](Case& c,
                          const TensorMap& given) { return fit_to_activations(c, given, kHidden); },
      .execute = execute_norm,
      .sizes_text = [](const Case& c) { return fmt::format("{} x {}", c[kTokens], c[kHidden]); },
      .cost = norm_cost,
      .settle = settle_norm,
      .remedies = [](const Case&) { return std::vector<Json>(1, {{"reduce-dtype", "fp32"}}); },
      .faults = {{missing_reduction},
                 {wrong_scale},
                 {local_statistics},
                 {wrong_epsilon},
                 {replicas_disagree},
                 {inputs_differ},
                 {low_precision_operands},
                 {low_precision_reduction},
                 {out_of_range}},
      .sizes = {&kTokens, &kHidden, &kRanks}};
  return {.name = name,
          .options = merged({{&kTokens, &kNormSplit}, norm_layer_options()}),
          .layers = norm_layers,
          .assumed = {&kEps},
          .kernel = kernel};
}

}  // namespace

Operator layernorm_operator() { return norm_operator("layernorm"); }
Operator rmsnorm_operator() { return norm_operator("rmsnorm"); }

}  // namespace shardiff
