#pragma once

#include <array>
#include <optional>

#include "shardiff/numeric/tensor.hpp"

// What a capture knows of the kernels that really ran. docs/capture-format.md
// defines each sum.
namespace shardiff {

// One result of a kernel, against its wide form on the same real inputs.
struct FormCheck {
  Index rank = 0;
  Index stack = 0;
  Index call = -1;
  Index step = 0;
  bool is_backward = false;
  std::string kernel;
  Index result = 0;
  double unit = 0;  // of the fewest bits that it may compute with
  bool truncates = false;
  double magnitudes = 0;
  double squares = 0;
  double errors = 0;
  double rounding = 0;
  double excess = 0;
  double scatter = 0;
  double conditioning = 0;
};

// An [m, k] times a [k, n] matrix. A T among the transposes is an operand that is stored by
// columns.
struct GemmShape {
  Index m = 0;
  Index n = 0;
  Index k = 0;
  Index batch = 1;
  std::string transposes;
  std::string dtype;
  bool has_bias = false;
  auto operator<=>(const GemmShape&) const = default;
};

struct CapturedGemm {
  Index rank = 0;
  Index call = -1;
  bool is_backward = false;
  GemmShape shape;
};

// An outermost call of compiled code.
struct CompiledRegion {
  std::string name;
  Index stack = 0;
  Index call = -1;     // if it is a module
  bool draws = false;  // random numbers
};

struct Sketch {
  std::array<double, 256> sums{};
  double non_finite = 0;
};

// One tensor at one moment: its twin, its real values in the capture, and those of the plain run.
struct TensorProbe {
  // Compiled code is given the first three, and makes the others.
  enum class Kind : std::uint8_t { weight, input, loss, output, gradient, state };
  Index rank = 0;
  Index tick = 0;
  Kind kind{};
  std::string name;
  Index step = 0;
  Index region = -1;
  Index count = 0;
  std::string dtype;
  Sketch twin{};
  Sketch eager{};
  std::optional<Sketch> plain{};  // if that run had this tensor, in this size

  [[nodiscard]] bool is_given() const { return kind <= Kind::loss; }
};

}  // namespace shardiff
