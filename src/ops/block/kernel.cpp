// A transformer's MLP block with an output head: norm, up (column-parallel), GELU, down
// (row-parallel), residual and head (column-parallel, gathered), then backward and clipping.
#include "kernel.hpp"

#include <fmt/format.h>

#include "../clip/kernel.hpp"
#include "../linear/layer.hpp"
#include "gelu.hpp"

namespace shardiff {
namespace {

class Block {
 public:
  Block(Execution& run, const TensorMap& operands)
      : run_(run), config_(run.config), operands_(operands), dtype_(storage_of(config_[kDtype])) {}

  Ranks execute() {
    NormLayer norm(step("norm"), config_[kBlockNorm],
                   config_[kSequenceParallel] ? std::optional(NormSplit::tokens) : std::nullopt,
                   operands_.at("norm.weight"), find_tensor(operands_, "norm.bias"));
    LinearLayer up = linear("up", {.sequence_parallel = config_[kSequenceParallel]});
    LinearLayer down =
        linear("down", {.row_parallel = true, .sequence_parallel = config_[kSequenceParallel]});
    LinearLayer head =
        linear("head", {.gather_output = true, .sequence_parallel = config_[kSequenceParallel]});
    const auto forward = [&](const char* name, auto& layer, const PerRank& input) {
      step(name);
      return layer.forward(for_gemm(input));
    };
    const auto backward = [&](const char* name, auto& layer, const PerRank& gradient) {
      step(name);
      return layer.backward(for_gemm(gradient));
    };

    const PerRank input = config_[kSequenceParallel] ? run_.shard(operands_.at("input"), 0)
                                                     : run_.replicate(operands_.at("input"));
    const PerRank inner =
        forward("up", up, config_[kPostNorm] ? input : forward("norm", norm, input));
    const PerRank sum = residual(input, forward("down", down, activate(inner)));
    forward("head", head, config_[kPostNorm] ? forward("norm", norm, sum) : sum);

    PerRank gradient = backward("head", head, run_.replicate(operands_.at("grad_output")));
    if (config_[kPostNorm]) gradient = backward("norm", norm, gradient);
    gradient = backward("up", up, activate_backward(inner, backward("down", down, gradient)));
    if (!config_[kPostNorm]) backward("norm", norm, gradient);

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
    return {run_, form, config_[kTokens], operands_.at(aliased ? "up.weight" : prefix + "weight"),
            find_tensor(operands_, prefix + "bias")};
  }

  // With --dtype tf32 every operand is a tf32 number, as the drawn ones are.
  [[nodiscard]] PerRank for_gemm(const PerRank& tensors) const {
    return converted(tensors, config_[kDtype]);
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

}  // namespace

Ranks execute_block(Execution& run, const TensorMap& operands) {
  return Block(run, operands).execute();
}

}  // namespace shardiff
