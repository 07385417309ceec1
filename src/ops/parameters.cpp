#include "shardiff/ops/parameters.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/formula.hpp"
#include "shardiff/ops/operands.hpp"

namespace shardiff {

std::vector<Parameter> model_parameters(const Case& config) {
  if (!config.parameters.empty()) return config.parameters;
  const Index width = std::clamp<Index>(
      static_cast<Index>(std::bit_floor(
          static_cast<std::uint64_t>(std::sqrt(static_cast<double>(config.elements))))) /
          2,
      1, 4096);
  const Index rows = (config.elements - width) / width / 3;
  std::vector<Parameter> parameters{{"norm.weight", {width}, Holding::replica}};
  if (rows > 0) {
    parameters.push_back({"up.weight", {rows, width}, Holding::dim0});
    parameters.push_back({"down.weight", {width, rows}, Holding::dim1});
    parameters.push_back({"embedding.weight", {rows, width}, Holding::tied});
  }
  if (const Index rest = config.elements - width - (3 * rows * width); rest > 0)
    parameters.push_back({"up.bias", {rest}, Holding::dim0});
  return parameters;
}

double parameter_elements(const Case& config) {
  double elements = 0;
  for (const auto& parameter : model_parameters(config))
    elements += static_cast<double>(element_count(parameter.shape));
  return elements;
}

Tensor fit_to_gradients(Case& config, const TensorMap& given, const std::string& prefix,
                        bool stacked) {
  const Strings names = names_after(prefix, given);
  if (names.empty())
    throw InputError("--inputs needs a tensor named '{}NAME' for each gradient", prefix);
  const bool listed = !config.parameters.empty();
  Tensor gradient;
  for (const auto& name : names) {
    gradient = required_input(given, prefix + name);
    Shape shape = gradient.shape();
    if (stacked && shape.size() > 1) shape.erase(shape.begin());
    if (!listed)
      config.parameters.push_back(
          {name, shape, shape.size() > 1 ? Holding::dim0 : Holding::replica});
  }
  return gradient;
}

}  // namespace shardiff
