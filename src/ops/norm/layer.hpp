#pragma once

#include "settings.hpp"
#include "shardiff/ops/operator.hpp"

namespace shardiff {

// A layer norm or RMS norm whose ranks hold all of it, some of its tokens, or part of its width.
class NormLayer {
 public:
  NormLayer(Execution& run, NormKind kind, std::optional<NormSplit> split, const Tensor& weight,
            const std::optional<Tensor>& bias);

  // Each takes and returns what the ranks hold, and adds the layer's tensors to `tensors`.
  PerRank forward(const PerRank& input);
  PerRank backward(const PerRank& grad_output);
  Ranks tensors;

 private:
  // Two numbers for each row.
  struct RowPair {
    std::vector<float> first;
    std::vector<float> second;
  };
  [[nodiscard]] bool shares_rows() const;
  [[nodiscard]] float row_width(Index slot) const;
  [[nodiscard]] PerRank each_pair(
      const std::function<void(Index slot, Range batch, Out first, Out second)>& fill) const;
  [[nodiscard]] RowPair statistics(Index slot, const Tensor& moments) const;
  [[nodiscard]] Execution::RowBatch rows(Index slot, Range batch) const;
  [[nodiscard]] Tensor by_batches(Index slot,
                                  const std::function<void(Range batch, Out out)>& fill) const;
  void store_parameter_gradient(const std::string& name, const PerRank& sums);

  Execution& run_;
  bool centred_;
  std::optional<NormSplit> split_;
  Index width_;
  DType dtype_;
  PerRank weight_;
  PerRank bias_;
  PerRank input_;
  std::vector<RowPair> statistics_;  // mean and rstd
};

[[nodiscard]] std::vector<Operand> norm_parameters(const Case& config, const std::string& prefix,
                                                   NormKind kind);
[[nodiscard]] FormulaPointer norm_formula(const Case& config, NormKind kind);

}  // namespace shardiff
