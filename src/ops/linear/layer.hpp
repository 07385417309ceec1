#pragma once

#include "shardiff/config/json.hpp"
#include "shardiff/ops/linear/settings.hpp"
#include "shardiff/ops/operator.hpp"

namespace shardiff {

// A tensor-parallel linear layer. Column-parallel shards the weight's rows (its outputs), and
// row-parallel its columns (its inputs).
class LinearLayer {
 public:
  struct Form {
    bool row_parallel = false;
    bool gather_output = false;
    bool sequence_parallel = false;
  };
  LinearLayer(Execution& run, Form form, Index tokens, const Tensor& weight,
              const std::optional<Tensor>& bias);

  // Each takes and returns what the ranks hold, and adds the layer's tensors to `tensors`.
  PerRank forward(const PerRank& input);
  PerRank backward(const PerRank& grad_output);
  Ranks tensors;

 private:
  [[nodiscard]] Tensor multiply(Gemm gemm) const;
  [[nodiscard]] PerRank sum_over_ranks(PerRank parts, bool scatter) const;
  [[nodiscard]] Tensor product(const Gemm& gemm, bool k_is_sharded) const;
  [[nodiscard]] Tensor weight_gradient(const Tensor& dy, const Tensor& x) const;
  [[nodiscard]] Tensor bias_gradient(const Tensor& dy) const;
  [[nodiscard]] Tensor local_output(Index slot, Index rank, bool with_bias) const;

  Execution& run_;
  Form form_;
  Index tokens_;
  Index out_features_;
  DType out_;
  PerRank weight_;
  PerRank bias_;   // empty without one
  PerRank input_;  // with all its tokens
};

[[nodiscard]] std::vector<Operand> linear_parameters(const Case& config, const std::string& prefix,
                                                     Index out, Index in, double scale);

void validate_linear_layer(const Case& config, Index sharded_length);

// What a side's settings and algorithms say about the noise of its GEMMs.
[[nodiscard]] SideHints linear_hints(const Execution& run, const TensorMap& tensors);

// Settings that might give a linear layer the same bits on both sides.
[[nodiscard]] std::vector<Json> linear_remedies(const Case& config);

}  // namespace shardiff
