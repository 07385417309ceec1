#pragma once

#include <any>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/config/vocabulary.hpp"
#include "shardiff/judge/reference.hpp"

// What an operator should compute, apart from any way of sharding it.
namespace shardiff {

// When a tensor comes to be. The order is that of a training step.
enum class Phase : std::uint8_t { forward, backward, update };
template <>
inline Strings spellings<Phase>() {
  return {"forward", "backward", "update"};
}

// As a role's first axis, this stands for all dimensions but the last.
inline constexpr const char* kTokenAxis = "tokens";

// The part that one tensor plays in a formula.
struct Role {
  enum class Kind : std::uint8_t { parameter, activation, result };
  // How an operand enters the results that need it.
  enum class Use : std::uint8_t {
    streamed,  // the kernel's main loop reads it, and may round it on the way
    beside,    // it is read outside that loop
    addend,    // it is added to every row, last
    scale,     // it multiplies another operand, and has a dtype of its own
    integer,   // indices or counts, which must be equal on both sides
  };
  std::string name;
  Kind kind;
  Phase phase;
  Strings axes{};   // a name for each dimension; equal names have equal sizes
  Strings needs{};  // the operands of a result; one that ends in ? may be absent
  Use use = Use::streamed;
  std::string follows{};       // an earlier result that this one is computed from
  bool own_precision = false;  // its own dtype, not the layer's narrowest, sets its noise
  bool accumulated = false;    // it may be added up over micro-batches of any size

  [[nodiscard]] bool is_result() const { return kind == Kind::result; }
  [[nodiscard]] bool has_tokens() const { return !axes.empty() && axes.front() == kTokenAxis; }
  [[nodiscard]] bool has_axis(const std::string& axis) const;
  // Empty if that dimension has no name.
  [[nodiscard]] std::string axis_at(int dim, int dimensions) const;
};

struct Problem;
struct Hypotheses;

// All that the judge knows of an operator. A derived class also holds the formula's constants, so a
// hypothesis about those is a changed copy.
class Formula {
 public:
  virtual ~Formula() = default;
  [[nodiscard]] virtual std::string_view name() const = 0;
  // The roles that these tensors fill. Throws InputError if they do not fit together.
  [[nodiscard]] virtual std::vector<Role> roles(const TensorMap& tensors) const = 0;
  // The results that have fixed names, or else an example of one. Messages quote the first.
  [[nodiscard]] virtual Strings result_names() const = 0;
  [[nodiscard]] virtual Reference reference(const Problem& problem, const std::string& result,
                                            const Assumptions& assumptions) const = 0;
  [[nodiscard]] virtual const Hypotheses& hypotheses() const;

  // What every result's reference rests on, to be measured once.
  [[nodiscard]] virtual std::any measure(const TensorMap& /*operands*/) const { return {}; }
  // Whether autocast rounds the operands to the layer's 16-bit dtype.
  [[nodiscard]] virtual bool is_autocast() const { return false; }
  // Whether rounding puts one factor on all of a result, in place of scattering it.
  [[nodiscard]] virtual bool errs_by_one_factor() const { return false; }
};
using FormulaPointer = std::shared_ptr<const Formula>;

template <class Own>
[[nodiscard]] FormulaPointer shared_formula(Own formula) {
  return std::make_shared<const Own>(std::move(formula));
}

[[nodiscard]] std::optional<Tensor> find_tensor(const TensorMap& tensors, const std::string& name);

// A formula with its whole operands.
struct Problem {
  Problem(FormulaPointer what, TensorMap tensors);

  FormulaPointer formula;
  TensorMap operands;
  std::shared_ptr<const std::any> measured;  // by Formula::measure

  [[nodiscard]] std::optional<Tensor> find(const std::string& name) const {
    return find_tensor(operands, name);
  }
  [[nodiscard]] Problem with(TensorMap tensors) const { return {formula, std::move(tensors)}; }
  [[nodiscard]] Reference reference(const std::string& result,
                                    const Assumptions& assumptions) const {
    return formula->reference(*this, result, assumptions);
  }

  template <class Own>
  [[nodiscard]] const Own& formula_as() const {
    return dynamic_cast<const Own&>(*formula);
  }
  // The same problem with one member of its formula changed.
  template <class Own, class Member>
  [[nodiscard]] Problem with(Member Own::* member, std::type_identity_t<Member> value) const {
    Own changed = formula_as<Own>();
    changed.*member = std::move(value);
    Problem problem = *this;
    problem.formula = shared_formula(std::move(changed));
    return problem;
  }
};

// The roles that have a tensor. Optional operands that are absent are taken out of `needs`. A
// result without its operands is an error.
[[nodiscard]] std::vector<Role> present_roles(const std::vector<Role>& all,
                                              const TensorMap& tensors);

// Checks that dimensions with the same name have the same size.
void require_matching_axes(const std::vector<Role>& roles, const TensorMap& tensors);

// What follows `prefix` in each name that starts with it.
[[nodiscard]] Strings names_after(std::string_view prefix, const TensorMap& tensors);

// Those tensors, by those names.
[[nodiscard]] TensorMap tensors_under(const std::string& prefix, const TensorMap& tensors);

}  // namespace shardiff
