#include "shardiff/ops/operands.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/random.hpp"
#include "shardiff/numeric/sums.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {
namespace {

using OperandKind = Operand::Kind;

// Values of about unit size, before the operand's own deviation and mean.
void draw_unit_values(const Operand& operand, Data data, const RandomStream& stream, Range range,
                      float* out) {
  const bool activation = operand.kind == OperandKind::activation;
  if (data == Data::constant) {
    std::fill_n(out, range.size, 0.1F);
  } else if (data == Data::uniform) {
    stream.uniform(range.begin, range.size, out);
    // Activations share one sign, as after a ReLU. The rest are centred.
    for (Index i = 0; !activation && i < range.size; ++i)
      out[i] = ((2 * out[i]) - 1) * std::numbers::sqrt3_v<float>;
  } else {
    stream.normal(range.begin, range.size, out);
  }
  constexpr Index kOutlierSpacing = 61;
  constexpr float kOutlierSize = 30;
  for (Index i = 0; data == Data::outliers && activation && i < range.size; ++i) {
    if ((range.begin + i) % operand.shape.back() % kOutlierSpacing == 0) out[i] *= kOutlierSize;
  }
}

double deviation_of(const Operand& operand, Data data) {
  const bool matrix = operand.shape.size() == 2 && operand.kind != OperandKind::gradient;
  const auto fan_in = static_cast<double>(operand.shape.back());
  if (data == Data::xavier && matrix)
    return operand.deviation * std::sqrt(2 / (fan_in + static_cast<double>(operand.shape.front())));
  return operand.kind == OperandKind::weight ? operand.deviation / std::sqrt(fan_in)
                                             : operand.deviation;
}

// Only the leading dimensions of an activation may differ from the matrix that is wanted.
Tensor given_operand(const Operand& operand, const Tensor& tensor) {
  if (!is_float(tensor.dtype()))
    throw InputError("--inputs: '{}' is {}, not floating-point", operand.name,
                     name_of(tensor.dtype()));
  if (tensor.size() != element_count(operand.shape) || tensor.cols() != operand.shape.back()) {
    throw InputError("--inputs: '{}' has the shape {}, and the other operands need {}",
                     operand.name, shape_text(tensor.shape()), shape_text(operand.shape));
  }
  return converted(tensor, operand.dtype).reshaped(operand.shape).in_memory();
}

}  // namespace

Tensor draw_operand(const Operand& operand, Data data, Index seed) {
  const RandomStream stream(seed, operand.name);
  const bool integers = data == Data::integers;
  const auto deviation =
      static_cast<float>(integers ? std::ceil(operand.deviation) : deviation_of(operand, data));
  const auto mean = static_cast<float>(operand.mean);
  const auto half_density = static_cast<float>(std::min(operand.density, 2.0 / 3) / 2);
  return Tensor::generate(operand.dtype, operand.shape, [&](Index begin, Index count, float* out) {
    if (integers) {
      stream.uniform(begin, count, out);
      for (Index i = 0; i < count; ++i)
        out[i] = static_cast<float>(int{out[i] < half_density} - int{out[i] >= 1 - half_density});
    } else {
      draw_unit_values(operand, data, stream, {begin, count}, out);
    }
    for (Index i = 0; i < count; ++i) out[i] = (out[i] * deviation) + mean;
    if (const float size = largest_magnitude(out, count); size > format_of(operand.dtype).largest) {
      throw InputError("'{}' would hold {:.3g}, beyond the range of {}: lower --scale",
                       operand.name, size, name_of(operand.dtype));
    }
  });
}

TensorMap make_operands(const std::vector<Operand>& operands, const Case& config,
                        const TensorMap& given) {
  TensorMap tensors;
  for (const auto& operand : operands) {
    if (const auto found = given.find(operand.name); found != given.end()) {
      tensors[operand.name] = given_operand(operand, found->second);
    } else if (given.empty() || operand.kind == OperandKind::gradient) {
      tensors[operand.name] = draw_operand(operand, config[kData], config[kSeed]);
    } else if (!operand.optional) {
      throw InputError("--inputs has no tensor named '{}', which {} needs", operand.name,
                       config[kOp]);
    }
  }
  return tensors;
}

Tensor required_input(const TensorMap& given, const std::string& name) {
  const auto found = given.find(name);
  if (found == given.end() || found->second.size() == 0 || found->second.dimensions() == 0) {
    throw InputError(
        "--inputs needs a tensor named '{}' with at least one dimension and one element", name);
  }
  return found->second;
}

void take_size(Case& config, const Option<Index>& option, Index size) {
  if (config.has(option) && config[option] != size)
    throw InputError("--{} is {}, and --inputs has {}: leave the flag out", option.key,
                     config[option], size);
  config.set(option, size);
}

Tensor fit_to_activations(Case& config, const TensorMap& given, const Option<Index>& width) {
  Tensor input = required_input(given, "input");
  take_size(config, kTokens, input.rows());
  take_size(config, width, input.cols());
  return input;
}

}  // namespace shardiff
