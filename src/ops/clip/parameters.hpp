#pragma once

#include "shardiff/ops/options.hpp"

// The parameters whose gradients clip and grad-sync work on.
namespace shardiff {

// How the tensor-parallel ranks hold a parameter. A tied one is sharded, and on two stages.
enum class Holding : std::uint8_t { dim0, dim1, replica, tied };
template <>
inline Strings spellings<Holding>() {
  return {"dim0", "dim1", "replica", "tied"};
}

struct Parameter {
  std::string name;
  Shape shape;
  Holding placement = Holding::replica;
};
void parse_value(const std::string& text, Parameter& out);
[[nodiscard]] Json value_json(const Parameter& value);

inline const Option<std::vector<Parameter>> kParameters{
    "parameters", Topic::sizes, {}, "NAME:SHAPE:dim0|dim1|replica|tied,... in place of --elements"};

// --parameters, or a small model with --elements in all.
[[nodiscard]] std::vector<Parameter> model_parameters(const Case& config);
[[nodiscard]] double parameter_elements(const Case& config);

// Unless --parameters lists them, takes them from the tensors named PREFIX + NAME, each of which
// may stack many gradients along its first dimension. Returns the last of those.
Tensor fit_to_gradients(Case& config, const TensorMap& given, const std::string& prefix,
                        bool stacked);

}  // namespace shardiff
