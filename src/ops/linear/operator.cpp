#include "shardiff/ops/operator.hpp"

#include <algorithm>

#include "layer.hpp"
#include "scales.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/linear/formula.hpp"

namespace shardiff {
namespace {

constexpr const char* kOtherLayersWeight = "other.weight";

std::vector<Operand> linear_operands(const Case& c) {
  auto operands = linear_parameters(c, "", c[kOut], c[kIn], c[kWeightScale]);
  const double density = std::min(operands.front().density, 96 / static_cast<double>(c[kTokens]));
  if (plants(c, Cause::aliased_weight)) {
    operands.push_back(operands.front());
    operands.back().name = kOtherLayersWeight;
  }
  operands.push_back(
      {"input", {c[kTokens], c[kIn]}, Operand::Kind::activation, c[kDtype], c[kScale], 0, density});
  operands.push_back(
      {"grad_output", {c[kTokens], c[kOut]}, Operand::Kind::gradient, c[kDtype], 1, 0, density});
  return operands;
}

Tensor fit_linear(Case& c, const TensorMap& given) {
  Tensor input = fit_to_activations(c, given, kIn);
  take_size(c, kOut, required_input(given, "weight").rows());
  return input;
}

// Two products beyond fp16's range that cancel, in the first and last terms of the sharded sum.
void plant_cancelling_products(const Case& config, TensorMap& operands) {
  const bool row = is_row_parallel(config);
  Tensor& activation = operands.at(row ? "input" : "grad_output");
  Tensor& weight = operands.at("weight");
  activation = with_element(with_element(activation, 0, 384), activation.cols() - 1, 384);
  weight = with_element(with_element(weight, 0, 192),
                        row ? weight.cols() - 1 : weight.size() - weight.cols(), -192);
}

Ranks execute_linear(Execution& run, const TensorMap& drawn) {
  const Case& c = run.config;
  TensorMap operands = drawn;
  if (plants(c, Cause::out_of_range)) plant_cancelling_products(c, operands);
  const bool row = is_row_parallel(c);
  LinearLayer layer(run, {row, c[kGatherOutput], c[kSequenceParallel]}, c[kTokens],
                    operands.at(run.injects(Cause::aliased_weight) ? kOtherLayersWeight : "weight"),
                    find_tensor(operands, "bias"));
  const auto place = [&](const char* name, bool by_features) {
    if (by_features) return run.shard(operands.at(name), 1);
    return c[kSequenceParallel] ? run.shard(operands.at(name), 0)
                                : run.replicate(operands.at(name));
  };
  layer.forward(place("input", row));
  layer.backward(place("grad_output", !row && !c[kGatherOutput]));
  if (const auto other = find_tensor(operands, kOtherLayersWeight))
    store(layer.tensors, kOtherLayersWeight, run.shard(*other, row ? 1 : 0));
  return layer.tensors;
}

std::vector<Layer> linear_layers(const Case& c) {
  return {{.formula = shared_formula(LinearFormula{}),
           .usual_split = is_row_parallel(c) ? "in" : "out"}};
}

std::string linear_sizes(const Case& c) {
  return fmt::format("{} x {} -> {}", c[kTokens], c[kIn], c[kOut]);
}

OperatorKernel::Cost linear_cost(const Case& c) {
  const auto tokens = static_cast<double>(c[kTokens]);
  const auto in = static_cast<double>(c[kIn]);
  const auto out = static_cast<double>(c[kOut]);
  const double partials =
      static_cast<double>(c[kRanks]) * tokens * (is_row_parallel(c) ? out : in) / 2;
  return {(2 * ((tokens * in) + (tokens * out) + (in * out))) + partials, 3 * tokens * in * out, 3};
}

void settle_linear(Case& c) {
  if (c[kGatherOutput] && (c[kSequenceParallel] || is_row_parallel(c))) {
    throw InputError("--gather-output is for column-linear without --sequence-parallel");
  }
  if (plants(c, Cause::bias_per_rank) && c[kBias] == BiasMode::none)
    throw InputError("--inject bias-per-rank needs a bias");
  if (plants(c, Cause::replicas_disagree) && c[kSequenceParallel])
    throw InputError("--sequence-parallel leaves no replicas to disagree");
  validate_linear_layer(c, is_row_parallel(c) ? c[kIn] : c[kOut]);
}

Operator linear_operator(std::string_view name, const Options& own,
                         const std::vector<Fault>& own_faults) {
  using enum Cause;
  OperatorKernel kernel{.operands = linear_operands,
                        .fit_to_inputs = fit_linear,
                        .execute = execute_linear,
                        .hints = linear_hints,
                        .sizes_text = linear_sizes,
                        .cost = linear_cost,
                        .settle = settle_linear,
                        .remedies = linear_remedies,
                        .faults = {{missing_reduction},
                                   {wrong_scale},
                                   {shard_order},
                                   {duplicate_shard},
                                   {aliased_weight},
                                   {replicas_disagree},
                                   {inputs_differ},
                                   {low_precision_operands},
                                   {low_precision_accumulation},
                                   {low_precision_reduction},
                                   {out_of_range}},
                        .sizes = {&kTokens, &kIn, &kOut, &kRanks}};
  kernel.faults.insert(kernel.faults.end(), own_faults.begin(), own_faults.end());
  return {.name = name,
          .options = merged({{&kTokens, &kIn, &kOut, &kOutDtype}, own, linear_layer_options()}),
          .layers = linear_layers,
          .arrange = expand_scales,
          .kernel = kernel};
}

}  // namespace

Operator column_linear_operator() { return linear_operator("column-linear", {&kGatherOutput}, {}); }

Operator row_linear_operator() {
  return linear_operator("row-linear", {}, {{Cause::bias_per_rank}});
}

}  // namespace shardiff
