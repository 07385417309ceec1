#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/backend/kernels/styles.hpp"
#include "shardiff/config/case.hpp"
#include "shardiff/judge/reference.hpp"

// What an operator should compute, apart from any way of sharding it.
namespace shardiff {

// When a tensor comes to be. The order is that of a training step.
enum class Phase : std::uint8_t { forward, backward, update };
template <>
inline Strings spellings<Phase>() {
  return {"forward", "backward", "update"};
}

struct Role {
  enum class Kind : std::uint8_t { parameter, activation, result };
  std::string name;
  Kind kind;
  Phase phase;
  // A letter for each dimension. A leading T stands for all dimensions but the last.
  std::string axes{};
  Strings needs{};             // the operands of a result
  std::string follows{};       // an earlier result that this one is computed from
  bool own_precision = false;  // its own dtype, not the layer's narrowest, sets its noise

  [[nodiscard]] bool is_result() const { return kind == Kind::result; }
  [[nodiscard]] bool has_tokens() const { return axes.starts_with('T'); }
  [[nodiscard]] char axis_at(int dim, int dimensions) const;
};

// The constants of an operator's formula.
struct Constants {
  double eps = 1e-5;
  double max_norm = 1;
  NormType norm_type = NormType::two;
  double loss_scale = 1;
};

struct Problem;
struct NormTerms;

struct Formula {
  std::string_view name;
  // The roles that these tensors fill. Throws InputError if they do not fit together.
  std::vector<Role> (*roles)(const TensorMap& tensors);
  Reference (*reference)(const Problem& problem, const std::string& result,
                         const Assumptions& assumptions);
  void (*prepare)(Problem& problem) = nullptr;
};

extern const Formula kLinearFormula;
extern const Formula kLayerNormFormula;
extern const Formula kRmsNormFormula;
extern const Formula kClipFormula;
extern const Formula kAverageFormula;
extern const Formula kGatherFormula;
extern const Formula kGeluFormula;
extern const Formula kResidualFormula;

[[nodiscard]] inline bool is_norm(const Formula& formula) {
  return &formula == &kLayerNormFormula || &formula == &kRmsNormFormula;
}

[[nodiscard]] std::optional<Tensor> find_tensor(const TensorMap& tensors, const std::string& name);

// A formula with its whole operands.
struct Problem {
  Problem(const Formula& what, TensorMap tensors, Constants values, Index ranks = 1);

  const Formula* formula;
  TensorMap operands;
  Constants constants;
  Index averaged_over;  // grad-sync

  // clip: what the norm is made of, how often a gradient is counted if not once, and a norm to
  // use in place of the true one.
  std::shared_ptr<const NormTerms> norm_terms;
  std::map<std::string, double> counts;
  std::optional<double> given_norm;

  [[nodiscard]] std::optional<Tensor> find(const std::string& name) const {
    return find_tensor(operands, name);
  }
  [[nodiscard]] Problem with(TensorMap tensors) const {
    return {*formula, std::move(tensors), constants, averaged_over};
  }
  [[nodiscard]] Reference reference(const std::string& result,
                                    const Assumptions& assumptions) const {
    return formula->reference(*this, result, assumptions);
  }
};

// The roles that are present, and whose operands are. A result without its operands is an error.
[[nodiscard]] std::vector<Role> present_roles(const std::vector<Role>& all,
                                              const TensorMap& tensors);

// Checks that dimensions with the same letter have the same size.
void require_matching_axes(const std::vector<Role>& roles, const TensorMap& tensors);

// What follows `prefix` in each name that starts with it.
[[nodiscard]] Strings names_after(std::string_view prefix, const TensorMap& tensors);

// Those tensors, by those names.
[[nodiscard]] TensorMap tensors_under(const std::string& prefix, const TensorMap& tensors);

}  // namespace shardiff
