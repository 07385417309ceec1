#include "../clip/kernel.hpp"
#include "../linear/layer.hpp"
#include "formula.hpp"
#include "kernel.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/linear/formula.hpp"

namespace shardiff {
namespace {

std::vector<Operand> block_operands(const Case& c) {
  std::vector<Operand> operands{
      {"input", {c[kTokens], c[kHidden]}, Operand::Kind::activation, c[kDtype], c[kScale]},
      {"grad_output", {c[kTokens], c[kVocab]}, Operand::Kind::gradient, c[kDtype]}};
  for (const auto& part : {norm_parameters(c, "norm.", c[kBlockNorm]),
                           linear_parameters(c, "up.", c[kFfn], c[kHidden], c[kWeightScale]),
                           linear_parameters(c, "down.", c[kHidden], c[kFfn], c[kWeightScale])}) {
    operands.insert(operands.end(), part.begin(), part.end());
  }
  operands.push_back(linear_parameters(c, "head.", c[kVocab], c[kHidden], 1).front());
  return operands;
}

std::vector<Layer> block_layers(const Case& c) {
  const auto layer = [](const std::string& name, FormulaPointer formula, const char* split = "") {
    return Layer{name, name + '.', std::move(formula), split};
  };
  const FormulaPointer linear = shared_formula(LinearFormula{});
  std::vector<Layer> layers{
      layer("up", linear, "out"),   layer("gelu", shared_formula(GeluFormula{})),
      layer("down", linear, "in"),  layer("residual", shared_formula(ResidualFormula{})),
      layer("head", linear, "out"), {"clip", "", clip_formula(c)}};
  layers.insert(c[kPostNorm] ? layers.end() - 2 : layers.begin(),
                layer("norm", norm_formula(c, c[kBlockNorm])));
  return layers;
}

OperatorKernel::Cost block_cost(const Case& c) {
  const auto tokens = static_cast<double>(c[kTokens]);
  const double weights =
      static_cast<double>(c[kHidden]) * static_cast<double>((2 * c[kFfn]) + c[kVocab]);
  const double activations = tokens * static_cast<double>((c[kHidden] * (8 + (2 * c[kRanks]))) +
                                                          (4 * c[kFfn]) + (2 * c[kVocab]));
  return {(3 * weights) + activations, 3 * tokens * weights, 3};
}

void settle_block(Case& c) {
  if (plants(c, Cause::aliased_weight) && c[kVocab] != c[kFfn])
    throw InputError("--inject aliased-weight needs --vocab equal to --ffn");
  validate_linear_layer(c, c[kFfn]);
  validate_linear_layer(c, c[kVocab]);
}

Tensor fit_block(Case& c, const TensorMap& given) {
  Tensor input = fit_to_activations(c, given, kHidden);
  c.set(kFfn, required_input(given, "up.weight").rows());
  c.set(kVocab, required_input(given, "head.weight").rows());
  return input;
}

std::string block_sizes(const Case& c) {
  return fmt::format("{} x {} -> {} -> {} -> {}", c[kTokens], c[kHidden], c[kFfn], c[kHidden],
                     c[kVocab]);
}

}  // namespace

Operator block_operator() {
  using enum Cause;
  const OperatorKernel kernel{.operands = block_operands,
                              .fit_to_inputs = fit_block,
                              .execute = execute_block,
                              .hints = linear_hints,
                              .sizes_text = block_sizes,
                              .cost = block_cost,
                              .settle = settle_block,
                              .remedies = linear_remedies,
                              .faults = {{missing_reduction, "down"},
                                         {wrong_scale, "down"},
                                         {bias_per_rank, "down"},
                                         {shard_order, "up"},
                                         {duplicate_shard, "up"},
                                         {aliased_weight, "head"},
                                         {wrong_epsilon, "norm"},
                                         {double_count, "clip"},
                                         {inputs_differ, "up"},
                                         {low_precision_operands, "down"},
                                         {low_precision_accumulation, "down"},
                                         {low_precision_reduction, "down"}},
                              .sizes = {&kTokens, &kHidden, &kFfn, &kVocab, &kRanks}};
  return {.name = "block",
          .options = merged({{&kTokens, &kFfn, &kVocab, &kBlockNorm, &kPostNorm},
                             norm_layer_options(),
                             linear_layer_options(),
                             clipping_options()}),
          .layers = block_layers,
          .assumed = {&kEps, &kMaxNorm, &kNormType},
          .chain = Chain::whole,
          .kernel = kernel};
}

}  // namespace shardiff
