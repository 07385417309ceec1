#pragma once

#include <array>
#include <map>
#include <set>
#include <span>

#include "shardiff/config/json.hpp"
#include "shardiff/numeric/tensor.hpp"
#include "shardiff/numeric/text.hpp"

// One side of a comparison: the training steps that capture() recorded, on all of its ranks.
// docs/capture-format.md defines each sum. All are of the twins, if there are any.
namespace shardiff {

struct Totals {
  double magnitudes = 0;
  double squares = 0;
  double error_squares = 0;  // of the real values against their twins
  double error_dot = 0;
  double non_finite = 0;
  double overflowed = 0;  // real values that are not finite, whose twins are
  double bits = 0;

  // Of the two parts together, the second counted `weight` times.
  void add(const Totals& other, double weight = 1);
};

inline constexpr std::size_t kColumnClasses = 11;
struct RowSums {
  std::array<double, kColumnClasses> by_column{};
  double scattered = 0;
  Totals totals;
  // The same sums of the real values minus their twins: by column, and then the scattered one.
  std::array<float, kColumnClasses + 1> errors{};
};

// For each dimension of a tensor in turn, its sums over all other dimensions.
struct Margins {
  Shape shape;
  std::span<const double> sums;  // empty if they were not kept

  [[nodiscard]] std::span<const double> along(std::size_t dim) const;
};

using NamedNumbers = std::map<std::string, double>;

inline constexpr std::size_t kKeyClasses = 256;
inline constexpr std::size_t kPositionClasses = 251;
struct EndSums {
  std::array<double, kKeyClasses> by_key{};
  std::array<double, kPositionClasses> by_position{};
  Totals totals;
};

struct ModuleCall {
  Index rank = 0;
  std::string module;  // empty for the whole model
  Index parent = -1;
  Index head_dim = 0;
  bool recomputed = false;
  std::optional<Tensor> tokens{};  // of an outermost call
  std::optional<Tensor> mask{};
  std::optional<Tensor> indices{};  // the integers that a module without children was given
  NamedNumbers settings{};
};

// One use of an attention kernel. The tensors are [sequences, heads, tokens, features].
struct AttentionCall {
  Index call = 0;
  Index step = 0;
  Index after = 0;  // the first value that was recorded after it
  Index first_sequence = 0;
  double scale = 0;  // 0 if it is not known
  Tensor queries;
  Tensor keys;
  Tensor values;
  Tensor visible_runs;

  // The keys that one query sees, in order.
  [[nodiscard]] std::vector<Index> visible_to(Index sequence, Index head, Index query) const;
};

struct StepEvent {
  enum class Kind : std::uint8_t {
    lost,
    imported,
    exported,
    constant,
    random,
    choice,
    near_tie,
    kink,
    flipped,
    fused_attention,
    cast,
    collective
  };
  Index rank = 0;
  Kind kind{};
  std::string what;
  std::optional<std::string> module;
  Index step = 0;
  bool backward = false;
  std::string dtype;
  Index count = 0;
  double value = 0;  // of a constant
};

// The nearest recorded values that a tensor came from, and what happened on the way.
struct Ancestry {
  std::vector<Index> values;
  std::vector<Index> events;
};

// A module's input or output in one call, or its gradient.
struct StepValue {
  enum class Role : std::uint8_t { input, output, grad_output, grad_input };
  Index rank = 0;
  Index call = 0;
  Role role{};
  std::string slot;
  Index step = 0;
  Shape shape;
  std::string dtype;
  Ancestry from;
  std::span<const RowSums> rows;
  std::span<const double> columns;

  [[nodiscard]] bool is_backward() const { return role >= Role::grad_output; }
  [[nodiscard]] Index width() const { return std::ssize(columns); }
  [[nodiscard]] bool is_scalar() const { return width() == 1 && rows.size() == 1; }
};

// One rank's piece of a parameter or buffer, of its gradient, or of its value after a step.
struct EndPiece {
  enum class Kind : std::uint8_t { parameter, buffer, gradient, update };
  Index rank = 0;
  Kind kind{};
  Index start = 0;  // the piece that holds its first values
  Index step = 0;
  Index first = 0;  // where it begins in that piece
  Index count = 0;
  Shape shape;
  std::string dtype;
  EndSums sums;
  std::vector<double> whole;  // of a small one
  std::span<const double> margin_sums;

  // Of a start.
  Strings names;
  std::string holds;  // the narrowest dtype that has its values

  // Of a gradient.
  bool offered = false;        // to an optimizer
  bool absent = false;         // .grad is None
  std::vector<Index> partial;  // the global ranks over which it is still to be summed
  double factor = 1;           // that it is still to be multiplied by
  double clip = 1;             // that clipping has multiplied it by
  Ancestry from;

  [[nodiscard]] bool is_start() const { return kind <= Kind::buffer; }
  [[nodiscard]] Margins margins() const {
    return {shape, shape.size() == 1 ? std::span<const double>(whole) : margin_sums};
  }
};

// What one backward pass on one rank added to a parameter's gradient.
struct GradientTerm {
  Index rank = 0;
  std::string name;
  Index step = 0;
  Margins margins;
};

struct UnreadEnd {
  Index rank = 0;
  std::string name;
  Index step = 0;
  std::string why;
};

struct OptimizerStep {
  struct Group {
    NamedNumbers settings;
    std::set<std::string> parameters;  // none, if the optimizer has other tensors in their place
  };
  Index step = 0;
  double rate = 0;
  double gain = 0;  // the most by which it multiplies an error in a gradient
  Index rank = 0;
  std::string optimizer{};  // its class
  std::vector<Group> groups{};
  // Before the step, by parameter: the count of steps, and each tensor's sum of magnitudes.
  std::map<std::string, NamedNumbers> states{};
};

// A number that backward() was called on.
struct StepLoss {
  Index step = 0;
  double real = 0;
  double twin = 0;
  std::string dtype;
};

struct Steps {
  bool has_twins = true;
  bool compact = false;
  std::vector<Index> global_ranks;
  std::vector<ModuleCall> calls;
  std::vector<StepValue> values;  // by rank, and then in the order in which they were computed
  std::vector<StepEvent> events;
  std::vector<EndPiece> ends;
  std::vector<UnreadEnd> unread;
  std::vector<OptimizerStep> optimizer_steps;
  std::vector<AttentionCall> attentions;
  std::vector<GradientTerm> terms;
  std::vector<StepLoss> losses;
  std::set<std::string> outside;  // classes of modules that ran beside a model that was guessed
  bool has_errors = true;         // whether RowSums::errors were kept, or are truly zero
  std::set<std::vector<Index>> groups;                       // of global ranks that communicated
  std::map<std::vector<Index>, std::set<std::string>> axes;  // the names of groups of global ranks
  std::vector<std::shared_ptr<const void>> memory;

  [[nodiscard]] Index rank_count() const { return std::ssize(global_ranks); }
  [[nodiscard]] Index step_count() const;
  [[nodiscard]] const std::string& module_of(const StepValue& value) const {
    return calls[value.call].module;
  }
  // Null if there is none.
  [[nodiscard]] const StepEvent* event_in(const Ancestry& from, StepEvent::Kind kind) const;
};

// The summaries' names in a rank's file begin so, as no layer's do.
inline constexpr std::string_view kStepPrefix = "/";

// Adds the next rank. Throws InputError if the manifest and the tensors do not fit together.
void add_rank(Steps& steps, const Json& manifest, const TensorMap& tensors);

// The largest relative error of one rounding to a dtype, by PyTorch's name. 0 for integers.
[[nodiscard]] double unit_of(const std::string& dtype);

[[nodiscard]] inline std::string shown_name(const std::string& module) {
  return module.empty() ? "model" : module;
}
[[nodiscard]] std::string owner_of(const std::string& parameter);

}  // namespace shardiff
