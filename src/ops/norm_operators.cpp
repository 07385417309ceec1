#include <algorithm>
#include <array>

#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/norm.hpp"

namespace shardiff {
namespace {

NormKind norm_kind(const Case& c) { return parse_word<NormKind>(c.op); }

// Local statistics are a fault only where rows are split.
NormSplit norm_split(const Case& c) {
  return c.plants(Cause::local_statistics) ? NormSplit::hidden : c.split;
}

std::vector<Operand> norm_operands(const Case& c) {
  auto operands = norm_parameters(c, "", norm_kind(c));
  operands.push_back({"input", {c.tokens, c.hidden}, Operand::Kind::activation, c.dtype, c.scale});
  operands.push_back({.name = "grad_output",
                      .shape = {c.tokens, c.hidden},
                      .kind = Operand::Kind::gradient,
                      .dtype = c.dtype,
                      .density = 96 / static_cast<double>(c.tokens)});
  return operands;
}

Ranks execute_norm(Execution& run, const TensorMap& operands) {
  const Case& c = run.config;
  Tensor input = operands.at("input");
  // An ordinary fp16 number whose square is not one.
  if (c.plants(Cause::out_of_range)) input = with_element(input, 0, 384);
  const int dim = norm_split(c) == NormSplit::tokens ? 0 : 1;
  NormLayer layer(run, norm_kind(c), norm_split(c), operands.at("weight"),
                  find_tensor(operands, "bias"));
  layer.forward(run.shard(input, dim));
  layer.backward(run.shard(operands.at("grad_output"), dim));
  return layer.tensors;
}

void validate_norm(const Case& c) {
  constexpr std::array kInGradientSums{Cause::missing_reduction, Cause::low_precision_reduction,
                                       Cause::replicas_disagree};
  if (c.inject && c.split == NormSplit::hidden &&
      std::ranges::count(kInGradientSums, c.inject->cause) > 0) {
    throw InputError("--inject {} needs --split tokens", word_for(c.inject->cause));
  }
}

std::vector<Stage> norm_stages(const Case& c) {
  return {{.formula = norm_formula(norm_kind(c)), .constants = c.constants, .usual_split = 'T'}};
}

Operator::Cost norm_cost(const Case& c) {
  const double size = static_cast<double>(c.tokens) * static_cast<double>(c.hidden);
  return {4 * size, 200 * size};
}

Operator norm_operator(std::string_view name) {
  using enum Cause;
  return {
      .name = name,
      .operands = norm_operands,
      .fit_to_inputs = fit_to_activations,
      .execute = execute_norm,
      .stages = norm_stages,
      .sizes = [](const Case& c) { return fmt::format("{} x {}", c.tokens, c.hidden); },
      .cost = norm_cost,
      .validate = validate_norm,
      .remedies = [](const Case&) { return std::vector<Json>(1, {{"reduce-dtype", "fp32"}}); },
      .faults = {missing_reduction, wrong_scale, local_statistics, wrong_epsilon, replicas_disagree,
                 inputs_differ, low_precision_operands, low_precision_reduction, out_of_range},
      .size_keys = {"tokens", "hidden", "ranks"},
      .constant_keys = {"eps"}};
}

}  // namespace

Operator layernorm_operator() { return norm_operator("layernorm"); }
Operator rmsnorm_operator() { return norm_operator("rmsnorm"); }

}  // namespace shardiff
