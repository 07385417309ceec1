#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardiff/judge/diagnosis.hpp"
#include "shardiff/judge/formula.hpp"
#include "shardiff/mesh/layout.hpp"

// What goes into a judgement.
namespace shardiff {

// One step that is judged on its own operands. Its tensors are named prefix + role.
struct Layer {
  std::string name{};
  std::string prefix{};
  FormulaPointer formula;
  std::string usual_split{};     // the sharded axis, where the ranks' files do not show it
  bool optional = false;         // files may lack it
  DType autocast = DType::fp64;  // a narrower type that the layer is known to compute in
};

// How the layers hang together.
enum class Chain : std::uint8_t {
  none,
  whole,           // a layer's activations come from earlier layers, which answer for them
  with_gaps,       // likewise, but steps that were not captured may lie between them
  inputs_checked,  // likewise, and other evidence has compared the operands, in any layout
};

[[nodiscard]] constexpr bool is_captured(Chain chain) { return chain >= Chain::with_gaps; }

// What is known about a side beyond its tensors, mostly from the settings of `run`. Never the
// planted fault.
struct SideHints {
  std::map<std::string, Index> roundings;           // by tensor: narrow slices and micro-batches
  std::map<std::string, DType> narrow_accumulator;  // by tensor
  double underflow = 0;
  bool other_pass = false;       // its results need not have been computed from these operands
  bool casts_elsewhere = false;  // it is set to round at another step than the other side
};

struct Evidence {
  std::vector<Layer> layers;
  TensorMap full;
  std::vector<TensorMap> ranks;  // empty to judge `full` alone
  Layouts layouts{};
  SideHints unsharded{};
  SideHints sharded{};
  bool sharded_alone = false;  // `full` only gives the shapes
  Chain chain = Chain::none;
  std::vector<Missing> missing{};
  bool skips_misfits = false;  // a layer whose tensors do not fit together is left out
};

// For terms that are summed across ranks. Gives each rank's `name` a first dimension that counts
// its terms, if it holds just one with the size of `sum`. Where the unsharded file lacks the stack
// of all ranks' terms, adds it.
void stack_terms(Evidence& evidence, const std::string& name, const Tensor& sum);

}  // namespace shardiff
