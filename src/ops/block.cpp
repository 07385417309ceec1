// A transformer's MLP block with an output head: norm, up (column-parallel), GELU, down
// (row-parallel), residual and head (column-parallel, gathered), then backward and clipping.
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/clip.hpp"
#include "shardiff/ops/gelu.hpp"
#include "shardiff/ops/linear.hpp"
#include "shardiff/ops/norm.hpp"

namespace shardiff {
namespace {

// The step that a fault is planted in.
std::string step_for(Cause fault) {
  switch (fault) {
    case Cause::wrong_epsilon:
      return "norm";
    case Cause::shard_order:
    case Cause::duplicate_shard:
    case Cause::inputs_differ:
      return "up";
    case Cause::aliased_weight:
      return "head";
    case Cause::double_count:
      return "clip";
    default:
      return "down";
  }
}

class Block {
 public:
  Block(Execution& run, const TensorMap& operands)
      : run_(run), config_(run.config), operands_(operands), dtype_(storage_of(config_.dtype)) {}

  Ranks execute() {
    NormLayer norm(step("norm"), config_.block_norm,
                   config_.sequence_parallel ? std::optional(NormSplit::tokens) : std::nullopt,
                   operands_.at("norm.weight"), find_tensor(operands_, "norm.bias"));
    LinearLayer up = linear("up", {.sequence_parallel = config_.sequence_parallel});
    LinearLayer down =
        linear("down", {.row_parallel = true, .sequence_parallel = config_.sequence_parallel});
    LinearLayer head =
        linear("head", {.gather_output = true, .sequence_parallel = config_.sequence_parallel});
    const auto forward = [&](const char* name, auto& layer, const PerRank& input) {
      step(name);
      return layer.forward(for_gemm(input));
    };
    const auto backward = [&](const char* name, auto& layer, const PerRank& gradient) {
      step(name);
      return layer.backward(for_gemm(gradient));
    };

    const PerRank input = config_.sequence_parallel ? run_.shard(operands_.at("input"), 0)
                                                    : run_.replicate(operands_.at("input"));
    const PerRank inner =
        forward("up", up, config_.post_norm ? input : forward("norm", norm, input));
    const PerRank sum = residual(input, forward("down", down, activate(inner)));
    forward("head", head, config_.post_norm ? forward("norm", norm, sum) : sum);

    PerRank gradient = backward("head", head, run_.replicate(operands_.at("grad_output")));
    if (config_.post_norm) gradient = backward("norm", norm, gradient);
    gradient = backward("up", up, activate_backward(inner, backward("down", down, gradient)));
    if (!config_.post_norm) backward("norm", norm, gradient);

    for (const auto& [name, tensors] : {std::pair{"norm", &norm.tensors},
                                        {"up", &up.tensors},
                                        {"down", &down.tensors},
                                        {"head", &head.tensors}}) {
      adopt(name, *tensors);
    }
    clip();
    return ranks_;
  }

 private:
  Execution& step(const char* name) {
    run_.layer = name;
    return run_;
  }

  LinearLayer linear(const char* name, LinearLayer::Form form) {
    const std::string prefix = std::string(name) + '.';
    const bool aliased = step(name).injects(Cause::aliased_weight);
    return {run_, form, config_.tokens, operands_.at(aliased ? "up.weight" : prefix + "weight"),
            find_tensor(operands_, prefix + "bias")};
  }

  // With --dtype tf32 every operand is a tf32 number, as the drawn ones are.
  [[nodiscard]] PerRank for_gemm(const PerRank& tensors) const {
    return converted(tensors, config_.dtype);
  }

  PerRank activate(const PerRank& input) {
    PerRank output = run_.each_rank([&](Index slot, Index) {
      return mapped(input[slot], dtype_,
                    [](float* x, Index count) {
                      for (Index i = 0; i < count; ++i) x[i] = static_cast<float>(gelu(x[i]));
                    })
          .in_memory();
    });
    store(ranks_, "gelu.input", input);
    store(ranks_, "gelu.output", output);
    return output;
  }

  PerRank activate_backward(const PerRank& input, const PerRank& grad_output) {
    PerRank grad_input = run_.each_rank([&](Index slot, Index) {
      return Tensor::generate(dtype_, input[slot].shape(),
                              [&](Index begin, Index count, float* out) {
                                std::vector<float> x(count);
                                input[slot].read(begin, count, x.data());
                                grad_output[slot].read(begin, count, out);
                                for (Index i = 0; i < count; ++i)
                                  out[i] = static_cast<float>(out[i] * gelu_slope(x[i]));
                              });
    });
    store(ranks_, "gelu.grad_output", grad_output);
    store(ranks_, "gelu.grad_input", grad_input);
    return grad_input;
  }

  PerRank residual(const PerRank& input, const PerRank& branch) {
    PerRank sum =
        run_.each_rank([&](Index slot, Index) { return added(input[slot], branch[slot], dtype_); });
    store(ranks_, "residual.input", input);
    store(ranks_, "residual.branch", branch);
    store(ranks_, "residual.output", sum);
    return sum;
  }

  void adopt(const std::string& layer, const Ranks& tensors) {
    gradients_.resize(tensors.size());
    for (std::size_t slot = 0; slot < tensors.size(); ++slot) {
      for (const auto& [name, tensor] : tensors[slot]) {
        ranks_[slot][fmt::format("{}.{}", layer, name)] = tensor;
        if (name == "grad_weight" || name == "grad_bias")
          gradients_[slot][fmt::format("grad.{}.{}", layer, name.substr(5))] = tensor;
      }
    }
  }

  void clip() {
    clip_gradients(step("clip"), gradients_, run_.group.everyone(),
                   [](Index rank, const std::string& name) {
                     return rank == 0 || (!name.starts_with("norm.") && name != "down.bias");
                   });
    for (std::size_t slot = 0; slot < ranks_.size(); ++slot) ranks_[slot].merge(gradients_[slot]);
  }

  Execution& run_;
  const Case& config_;
  const TensorMap& operands_;
  DType dtype_;
  Ranks ranks_;
  Ranks gradients_;
};

Ranks execute_block(Execution& run, const TensorMap& operands) {
  if (run.config.inject) run.faulty_layer = step_for(run.config.inject->cause);
  return Block(run, operands).execute();
}

std::vector<Operand> block_operands(const Case& c) {
  std::vector<Operand> operands{
      {"input", {c.tokens, c.hidden}, Operand::Kind::activation, c.dtype, c.scale},
      {"grad_output", {c.tokens, c.vocab}, Operand::Kind::gradient, c.dtype}};
  for (const auto& part : {norm_parameters(c, "norm.", c.block_norm),
                           linear_parameters(c, "up.", c.ffn, c.hidden, c.weight_scale),
                           linear_parameters(c, "down.", c.hidden, c.ffn, c.weight_scale)}) {
    operands.insert(operands.end(), part.begin(), part.end());
  }
  operands.push_back(linear_parameters(c, "head.", c.vocab, c.hidden, 1).front());
  return operands;
}

std::vector<Stage> block_stages(const Case& c) {
  const auto stage = [&](const std::string& name, const Formula* formula, char split) {
    return Stage{name, name + '.', formula, c.constants, split};
  };
  std::vector<Stage> stages{
      stage("up", &kLinearFormula, 'O'),   stage("gelu", &kGeluFormula, '\0'),
      stage("down", &kLinearFormula, 'I'), stage("residual", &kResidualFormula, '\0'),
      stage("head", &kLinearFormula, 'O'), {"clip", "", &kClipFormula, c.constants}};
  stages.insert(c.post_norm ? stages.end() - 2 : stages.begin(),
                stage("norm", norm_formula(c.block_norm), '\0'));
  return stages;
}

Operator::Cost block_cost(const Case& c) {
  const auto tokens = static_cast<double>(c.tokens);
  const double weights = static_cast<double>(c.hidden) * static_cast<double>((2 * c.ffn) + c.vocab);
  const double activations =
      tokens * static_cast<double>((c.hidden * (8 + (2 * c.ranks))) + (4 * c.ffn) + (2 * c.vocab));
  return {(3 * weights) + activations, 3 * tokens * weights};
}

void validate_block(const Case& c) {
  if (c.plants(Cause::aliased_weight) && c.vocab != c.ffn)
    throw InputError("--inject aliased-weight needs --vocab equal to --ffn");
  validate_invariant_schedule(c, c.ffn);
  validate_invariant_schedule(c, c.vocab);
}

Tensor fit_block(Case& c, const TensorMap& given) {
  Tensor input = fit_to_activations(c, given);
  c.ffn = required_input(given, "up.weight").rows();
  c.vocab = required_input(given, "head.weight").rows();
  return input;
}

std::string block_sizes(const Case& c) {
  return fmt::format("{} x {} -> {} -> {} -> {}", c.tokens, c.hidden, c.ffn, c.hidden, c.vocab);
}

}  // namespace

Operator block_operator() {
  using enum Cause;
  return {.name = "block",
          .operands = block_operands,
          .fit_to_inputs = fit_block,
          .execute = execute_block,
          .stages = block_stages,
          .sizes = block_sizes,
          .cost = block_cost,
          .validate = validate_block,
          .remedies = linear_remedies,
          .faults = {missing_reduction, wrong_scale, bias_per_rank, shard_order, duplicate_shard,
                     aliased_weight, wrong_epsilon, double_count, inputs_differ,
                     low_precision_operands, low_precision_accumulation, low_precision_reduction},
          .size_keys = {"tokens", "hidden", "ffn", "vocab", "ranks"},
          .constant_keys = {"eps", "max-norm", "norm-type"},
          .layered = true};
}

}  // namespace shardiff
