#include "parameters.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "shardiff/judge/formula.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/operands.hpp"

namespace shardiff {

void parse_value(const std::string& text, Parameter& out) {
  const Strings fields = split(text, ':');
  if (fields.size() != 3 || fields[0].empty()) {
    throw InputError("'{}' is not NAME:SHAPE:PLACEMENT, such as weight:6x2:dim0", text);
  }
  out.name = fields[0];
  for (const auto& extent : split(lower_case(fields[1]), 'x'))
    parse_value(extent, out.shape.emplace_back());
  parse_value(fields[2], out.placement);
  const std::size_t needed = out.placement == Holding::dim1 ? 2 : 1;
  if (out.shape.size() < needed || element_count(out.shape) == 0) {
    throw InputError("'{}' needs a shape of at least {} with positive sizes", text,
                     counted(static_cast<Index>(needed), "dimension"));
  }
}

Json value_json(const Parameter& value) {
  return fmt::format("{}:{}:{}", value.name, fmt::join(value.shape, "x"),
                     word_for(value.placement));
}

std::vector<Parameter> model_parameters(const Case& config) {
  if (!config[kParameters].empty()) return config[kParameters];
  const Index width = std::clamp<Index>(
      static_cast<Index>(std::bit_floor(
          static_cast<std::uint64_t>(std::sqrt(static_cast<double>(config[kElements]))))) /
          2,
      1, 4096);
  const Index rows = (config[kElements] - width) / width / 3;
  std::vector<Parameter> parameters{{"norm.weight", {width}, Holding::replica}};
  if (rows > 0) {
    parameters.push_back({"up.weight", {rows, width}, Holding::dim0});
    parameters.push_back({"down.weight", {width, rows}, Holding::dim1});
    parameters.push_back({"embedding.weight", {rows, width}, Holding::tied});
  }
  if (const Index rest = config[kElements] - width - (3 * rows * width); rest > 0)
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
  std::vector<Parameter> found;
  Tensor gradient;
  for (const auto& name : names) {
    gradient = required_input(given, prefix + name);
    Shape shape = gradient.shape();
    if (stacked && shape.size() > 1) shape.erase(shape.begin());
    found.push_back({name, shape, shape.size() > 1 ? Holding::dim0 : Holding::replica});
  }
  if (config[kParameters].empty()) config.set(kParameters, found);
  return gradient;
}

}  // namespace shardiff
