#include <algorithm>

#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/linear.hpp"
#include "shardiff/ops/operator.hpp"

namespace shardiff {
namespace {

constexpr const char* kOtherLayersWeight = "other.weight";

bool is_row_parallel(const Case& config) { return config.op == "row-linear"; }

std::vector<Operand> linear_operands(const Case& c) {
  auto operands = linear_parameters(c, "", c.out, c.in, c.weight_scale);
  const double density = std::min(operands.front().density, 96 / static_cast<double>(c.tokens));
  if (c.plants(Cause::aliased_weight)) {
    operands.push_back(operands.front());
    operands.back().name = kOtherLayersWeight;
  }
  operands.push_back(
      {"input", {c.tokens, c.in}, Operand::Kind::activation, c.dtype, c.scale, 0, density});
  operands.push_back(
      {"grad_output", {c.tokens, c.out}, Operand::Kind::gradient, c.dtype, 1, 0, density});
  return operands;
}

Tensor fit_linear(Case& c, const TensorMap& given) {
  Tensor input = fit_to_activations(c, given);
  c.out = required_input(given, "weight").rows();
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
  if (c.plants(Cause::out_of_range)) plant_cancelling_products(c, operands);
  const bool row = is_row_parallel(c);
  LinearLayer layer(run, {row, c.gather_output, c.sequence_parallel}, c.tokens,
                    operands.at(run.injects(Cause::aliased_weight) ? kOtherLayersWeight : "weight"),
                    find_tensor(operands, "bias"));
  const auto place = [&](const char* name, bool by_features) {
    if (by_features) return run.shard(operands.at(name), 1);
    return c.sequence_parallel ? run.shard(operands.at(name), 0) : run.replicate(operands.at(name));
  };
  layer.forward(place("input", row));
  layer.backward(place("grad_output", !row && !c.gather_output));
  if (const auto other = find_tensor(operands, kOtherLayersWeight))
    store(layer.tensors, kOtherLayersWeight, run.shard(*other, row ? 1 : 0));
  return layer.tensors;
}

std::vector<Stage> linear_stages(const Case& c) {
  return {{"", "", &kLinearFormula, c.constants, is_row_parallel(c) ? 'I' : 'O'}};
}

std::string linear_sizes(const Case& c) {
  return fmt::format("{} x {} -> {}", c.tokens, c.in, c.out);
}

Operator::Cost linear_cost(const Case& c) {
  const auto tokens = static_cast<double>(c.tokens);
  const auto in = static_cast<double>(c.in);
  const auto out = static_cast<double>(c.out);
  const double partials =
      static_cast<double>(c.ranks) * tokens * (is_row_parallel(c) ? out : in) / 2;
  return {(2 * ((tokens * in) + (tokens * out) + (in * out))) + partials, 3 * tokens * in * out};
}

void validate_linear(const Case& c) {
  if (c.gather_output && (c.sequence_parallel || is_row_parallel(c))) {
    throw InputError("--gather-output is for column-linear without --sequence-parallel");
  }
  if (c.plants(Cause::bias_per_rank) && c.sharded.bias == BiasMode::none)
    throw InputError("--inject bias-per-rank needs a bias");
  if (c.plants(Cause::replicas_disagree) && c.sequence_parallel)
    throw InputError("--sequence-parallel leaves no replicas to disagree");
  validate_invariant_schedule(c, is_row_parallel(c) ? c.in : c.out);
}

Operator linear_operator(std::string_view name) {
  using enum Cause;
  return {.name = name,
          .operands = linear_operands,
          .fit_to_inputs = fit_linear,
          .execute = execute_linear,
          .stages = linear_stages,
          .sizes = linear_sizes,
          .cost = linear_cost,
          .validate = validate_linear,
          .remedies = linear_remedies,
          .faults = {missing_reduction, wrong_scale, shard_order, duplicate_shard, aliased_weight,
                     replicas_disagree, inputs_differ, low_precision_operands,
                     low_precision_accumulation, low_precision_reduction, out_of_range},
          .size_keys = {"tokens", "in", "out", "ranks"},
          .linear = true};
}

}  // namespace

Operator column_linear_operator() { return linear_operator("column-linear"); }

Operator row_linear_operator() {
  Operator op = linear_operator("row-linear");
  op.faults.push_back(Cause::bias_per_rank);
  return op;
}

}  // namespace shardiff
