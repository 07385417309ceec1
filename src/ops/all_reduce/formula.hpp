#pragma once

#include "shardiff/judge/formula.hpp"

namespace shardiff {

// output is the sum of input along its first dimension, which has each rank's term, or their mean.
// The output is taken flat, as the collective takes it.
class AllReduceFormula : public Formula {
 public:
  explicit AllReduceFormula(bool mean) : takes_mean(mean) {}

  bool takes_mean;
  // The other forms that hypotheses try: a weight for each term, and the divisor of a mean.
  std::vector<double> weights;
  std::optional<Index> given_divisor;

  [[nodiscard]] Index divisor(const Problem& problem) const;

  [[nodiscard]] std::string_view name() const override { return "all-reduce"; }
  [[nodiscard]] std::vector<Role> roles(const TensorMap& tensors) const override;
  [[nodiscard]] Strings result_names() const override { return {"output"}; }
  [[nodiscard]] Reference reference(const Problem& problem, const std::string& result,
                                    const Assumptions& assumptions) const override;
  [[nodiscard]] const Hypotheses& hypotheses() const override;
};

}  // namespace shardiff
