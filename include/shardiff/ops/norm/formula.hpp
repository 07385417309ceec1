#pragma once

#include "shardiff/judge/formula.hpp"

namespace shardiff {

// output = (input - mean) / sqrt(variance + eps) * weight + bias in each row, and its gradients. An
// RMS norm is not centred: its mean is taken to be 0.
class NormFormula : public Formula {
 public:
  NormFormula(bool is_centred, double epsilon) : centred(is_centred), eps(epsilon) {}

  bool centred;
  double eps;

  // The other forms that hypotheses try.
  enum class Cast : std::uint8_t { none, normalised, statistic };  // to the compute type
  enum class Variance : std::uint8_t { usual, unbiased, epsilon_outside };
  // Under an assumed overflow: in each square, in their sum too, or in the backward pass's cube.
  enum class OverflowAt : std::uint8_t { terms, sums, cube };
  // A statistic of each row that is kept in a narrower type than the layer's.
  struct NarrowStatistic {
    enum class Kind : std::uint8_t { variance, sum_of_squares, scale };
    Kind kind;
    DType dtype;
  };
  Cast cast = Cast::none;
  Variance variance = Variance::usual;
  OverflowAt overflow_at = OverflowAt::terms;
  std::optional<NarrowStatistic> narrow_statistic;

  [[nodiscard]] std::string_view name() const override { return centred ? "layernorm" : "rmsnorm"; }
  [[nodiscard]] std::vector<Role> roles(const TensorMap& tensors) const override;
  [[nodiscard]] Strings result_names() const override {
    return {"output", "grad_input", "grad_weight", "grad_bias"};
  }
  [[nodiscard]] Reference reference(const Problem& problem, const std::string& result,
                                    const Assumptions& assumptions) const override;
  [[nodiscard]] const Hypotheses& hypotheses() const override;
};

}  // namespace shardiff
