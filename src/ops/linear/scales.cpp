#include "scales.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "shardiff/diff/gap.hpp"
#include "shardiff/judge/few_roundings.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

std::string scale_name(const std::string& operand) { return operand + "_scale"; }

double largest_in(const Tensor& tensor) { return measure_gap(tensor, tensor).expected_max; }

// Blocks are nearly always a power of two long, and then the last may be short. At most one power
// of two gives that count. Zero if no length does.
Index block_length(Index extent, Index blocks) {
  if (blocks < 1 || blocks > extent) return 0;
  const auto usual =
      static_cast<Index>(std::bit_ceil(static_cast<std::uint64_t>(ceil_div(extent, blocks))));
  if (ceil_div(extent, usual) == blocks) return usual;
  return extent % blocks == 0 ? extent / blocks : 0;
}

Tensor expanded(const std::string& name, const Tensor& scale, const Tensor& operand) {
  if (operand.size() == 0) return filled(scale.dtype(), operand.shape(), 1);
  // _scaled_mm takes the scales of a weight's rows as [1, out].
  const bool by_row = scale.size() == operand.rows() &&
                      (scale.rows() == 1 || operand.dimensions() > scale.dimensions());
  const Tensor grid = (by_row ? scale.reshaped({scale.size(), 1}) : scale.as_matrix()).in_memory();
  const Index height = block_length(operand.rows(), grid.rows());
  const Index width = block_length(operand.cols(), grid.cols());
  if (height == 0 || width == 0) {
    throw InputError(
        "'{}' of shape {} does not fit its operand's {}: give one number, one for each row, or a "
        "matrix with one for each block",
        name, shape_text(scale.shape()), shape_text(operand.shape()));
  }
  return {grid.dtype(), operand.shape(),
          [=, cols = operand.cols()](Index begin, Index count, std::byte* out) {
            const Index bytes = bytes_of(grid.dtype());
            for (Index at = begin; at < begin + count; ++at) {
              const Index block = (at / cols / height * grid.cols()) + (at % cols / width);
              std::memcpy(out + ((at - begin) * bytes), grid.data().get() + (block * bytes), bytes);
            }
          }};
}

// A scale from a shard's own maximum takes that to the dtype's largest number, or to over half of
// it if scales are powers of two.
bool each_shard_fills_its_range(const Joined& stored) {
  return !stored.is(Placement::Kind::replicate) &&
         std::ranges::all_of(stored.chunks, [](const Chunk& held) {
           return held.tensor.size() == 0 ||
                  2 * largest_in(held.tensor) >= format_of(held.tensor.dtype()).largest;
         });
}

}  // namespace

void expand_scales(Evidence& evidence) {
  for (const std::string name : {"input", "weight", "grad_output"}) {
    const std::string scale = scale_name(name);
    const auto expand = [&](TensorMap& tensors) {
      if (!tensors.contains(scale)) return;
      if (!tensors.contains(name)) throw InputError("a file has '{}' and no '{}'", scale, name);
      tensors[scale] = expanded(scale, tensors.at(scale), tensors.at(name));
    };
    expand(evidence.full);
    std::ranges::for_each(evidence.ranks, expand);
    if (chunks_of(evidence.ranks, scale).empty()) continue;
    // Only the ranks may have quantised it.
    if (const auto plain = find_tensor(evidence.full, name))
      evidence.full.try_emplace(scale, filled(DType::fp32, plain->shape(), 1));
    if (const auto layout = layout_for(evidence.layouts, name)) evidence.layouts[scale] = *layout;
  }
}

Tensor dequantised(const Problem& problem, const std::string& name) {
  const Tensor& stored = problem.operands.at(name);
  const auto scale = problem.find(scale_name(name));
  if (!scale) return stored;
  return {DType::fp64, stored.shape(),
          [stored, factors = *scale](Index begin, Index count, std::byte* out) {
            std::vector<double> values(2 * count);
            stored.read(begin, count, values.data());
            factors.read(begin, count, values.data() + count);
            for (Index i = 0; i < count; ++i) values[i] *= values[count + i];
            std::memcpy(out, values.data(), count * sizeof(double));
          }};
}

double largest_scale(const Problem& problem, const Strings& names) {
  double product = 1;
  for (const auto& name : names) {
    if (const auto scale = problem.find(scale_name(name))) product *= largest_in(*scale);
  }
  return product;
}

std::optional<Finding> quantised_otherwise(const Side& unsharded, const Side& sharded,
                                           const Role& operand) {
  const bool is_scale = operand.use == Role::Use::scale;
  const std::string name =
      is_scale ? operand.name.substr(0, operand.name.rfind('_')) : operand.name;
  if (!sharded.tensors.contains(scale_name(name)) || !sharded.tensors.contains(name))
    return std::nullopt;
  const Joined& stored = sharded.tensors.at(name);
  const Joined& scales = sharded.tensors.at(scale_name(name));
  const DType dtype = stored.tensor().dtype();
  const Gap scale_gap =
      measure_gap(unsharded.problem().operands.at(scale_name(name)), scales.tensor());
  if (!stored.replicas_agree() || !scales.replicas_agree() || scale_gap.max == 0)
    return std::nullopt;

  // In units of the largest scale, where the dtype's subnormal numbers are its own.
  const bool both_quantised = is_fp8(unsharded.problem().operands.at(name).dtype());
  const auto unit = static_cast<float>(
      std::max(largest_in(scales.tensor()), both_quantised ? scale_gap.expected_max : 0));
  const Tensor expected = scaled(dequantised(unsharded.problem(), name), 1 / unit, DType::fp32);
  const Tensor actual = scaled(dequantised(sharded.problem(), name), 1 / unit, DType::fp32);
  const Gap gap = measure_gap(expected, actual);
  const double chance =
      kStandardErrors * gap.relative_rms() / std::sqrt(static_cast<double>(actual.size()));
  // Noise in the expected values shrinks the fitted factor by its own share of their squares.
  if (!within_few_roundings(expected, actual, dtype) ||
      std::abs(gap.factor - 1) > chance + square(gap.relative_rms()) + few_roundings(DType::fp32))
    return std::nullopt;

  if (gap.max == 0 || scale_gap.max_relative <= few_roundings(DType::fp32))
    return Finding{Cause::inherited, "its scale differs, and the scaled values agree"};
  if (!both_quantised) {
    return Finding{
        Cause::low_precision_operands,
        fmt::format("it is quantised to {} on the ranks only", name_of(dtype)),
        {{"mantissa_bits", format_of(dtype).fraction_bits}},
        "Quantise both sides alike. If this is intended, pass --allow low-precision-operands."};
  }
  const std::string apart =
      fmt::format("the scales are up to {} apart, and so the values {} (rms)",
                  percent(scale_gap.max_relative), percent(gap.relative_rms()));
  const std::map<std::string, double> fit{{"relative_rms", gap.relative_rms()}};
  if (!each_shard_fills_its_range(stored))
    return Finding{Cause::inputs_differ,
                   "the same values were quantised with other scales: " + apart, fit,
                   "Quantise both sides with the same scales, and blocks of the same size."};
  return Finding{
      Cause::local_statistics, "each rank takes its scale from its own shard's maximum: " + apart,
      fit,
      "All-reduce the maximum before quantising, or quantise first and shard afterwards. If a "
      "scale for each rank is intended, pass --allow local-statistics."};
}

}  // namespace shardiff
