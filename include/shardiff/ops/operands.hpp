#pragma once

#include <string>
#include <vector>

#include "shardiff/ops/options.hpp"

namespace shardiff {

// How one operand is drawn. Nothing here depends on the number of ranks.
struct Operand {
  enum class Kind : std::uint8_t { activation, weight, offset, gradient };
  std::string name;
  Shape shape;
  Kind kind;
  DType dtype;
  double deviation = 1;
  double mean = 0;
  double density = 1;     // the share of non-zero values under --data integers
  bool optional = false;  // --inputs may leave it out, and then there is none
};

[[nodiscard]] Tensor draw_operand(const Operand& operand, Data data, Index seed);

// Draws the operands, or takes them from `given`, where only gradients that it lacks are drawn.
[[nodiscard]] TensorMap make_operands(const std::vector<Operand>& operands, const Case& config,
                                      const TensorMap& given);

// The tensor of an --inputs file that some sizes are taken from.
[[nodiscard]] Tensor required_input(const TensorMap& given, const std::string& name);
// Sets a size from --inputs. Refuses a flag that says otherwise.
void take_size(Case& config, const Option<Index>& option, Index size);
// Sets the tokens and `width` from `input`, and returns it.
Tensor fit_to_activations(Case& config, const TensorMap& given, const Option<Index>& width);

}  // namespace shardiff
