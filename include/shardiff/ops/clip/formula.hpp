#pragma once

#include "shardiff/backend/kernels/styles.hpp"
#include "shardiff/judge/formula.hpp"

namespace shardiff {

// total_norm is the norm of every grad.NAME together, and
// clipped.NAME = grad.NAME * min(1, max_norm / (total_norm + 1e-6)).
class ClipFormula : public Formula {
 public:
  ClipFormula(double most, NormType type) : max_norm(most), norm_type(type) {}

  double max_norm;
  NormType norm_type;

  // The other forms that hypotheses try.
  std::map<std::string, double> counts;  // how often a gradient is counted, if not once
  std::optional<double> given_norm;      // in place of the true one
  Index longest_run = Index{1} << 19;    // terms that are added into one fp32 number

  [[nodiscard]] std::string_view name() const override { return "clip"; }
  [[nodiscard]] std::vector<Role> roles(const TensorMap& tensors) const override;
  [[nodiscard]] Strings result_names() const override { return {"total_norm"}; }
  [[nodiscard]] Reference reference(const Problem& problem, const std::string& result,
                                    const Assumptions& assumptions) const override;
  [[nodiscard]] const Hypotheses& hypotheses() const override;
  [[nodiscard]] std::any measure(const TensorMap& operands) const override;
  [[nodiscard]] bool errs_by_one_factor() const override { return true; }
};

}  // namespace shardiff
