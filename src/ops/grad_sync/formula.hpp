#pragma once

#include "shardiff/judge/formula.hpp"

// The two communication steps of grad-sync: gathering parameters and averaging gradients.
namespace shardiff {

// gathered.NAME is param.NAME, exactly.
class GatherFormula : public Formula {
 public:
  [[nodiscard]] std::string_view name() const override { return "gather"; }
  [[nodiscard]] std::vector<Role> roles(const TensorMap& tensors) const override;
  [[nodiscard]] Strings result_names() const override { return {"gathered.NAME"}; }
  [[nodiscard]] Reference reference(const Problem& problem, const std::string& result,
                                    const Assumptions& assumptions) const override;
};

// grad.NAME is the sum of local.NAME along its first dimension, which stacks the gradients of every
// rank and accumulation step, over the number of ranks.
class AverageFormula : public Formula {
 public:
  AverageFormula(Index ranks, double scale) : averaged_over(ranks), loss_scale(scale) {}

  Index averaged_over;
  double loss_scale;            // the gradients cross the wire times this
  std::vector<double> weights;  // for hypotheses: one for each term, if they are not all 1

  [[nodiscard]] std::string_view name() const override { return "average"; }
  [[nodiscard]] std::vector<Role> roles(const TensorMap& tensors) const override;
  [[nodiscard]] Strings result_names() const override { return {"grad.NAME"}; }
  [[nodiscard]] Reference reference(const Problem& problem, const std::string& result,
                                    const Assumptions& assumptions) const override;
  [[nodiscard]] const Hypotheses& hypotheses() const override;
};

}  // namespace shardiff
