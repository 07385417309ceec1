#include "conversion.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "shardiff/judge/slice_order.hpp"
#include "shardiff/numeric/text.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {
namespace {

constexpr Index kMostHashedSlices = Index{1} << 21;
constexpr Index kLargestHead = 1024;

// A rotary embedding pairs a head's features either as neighbours, or across its two halves.
std::optional<Finding> rotary_order(const std::vector<std::uint64_t>& expected,
                                    const std::vector<std::uint64_t>& actual) {
  const Index extent = std::ssize(expected);
  for (Index head = 4; head <= std::min(extent, kLargestHead); head += 2) {
    for (const bool to_neighbours : {true, false}) {
      Index index = 0;
      for (; extent % head == 0 && index < extent; ++index) {
        const Index feature = index % head;
        const Index halved = index - feature + (feature % 2 * head / 2) + (feature / 2);
        if (to_neighbours ? actual[index] != expected[halved] : actual[halved] != expected[index])
          break;
      }
      if (index < extent) continue;
      return Finding{
          Cause::shard_order,
          fmt::format("it is in the other RoPE order: in each head of {}, the rotated pairs are {}",
                      head,
                      to_neighbours ? "neighbours, where the expected ones are half a head apart"
                                    : "half a head apart, where the expected ones are neighbours"),
          {{"head_size", static_cast<double>(head)}},
          "Permute the rows of q and k once, or not at all if both models rotate alike."};
    }
  }
  return std::nullopt;
}

Tensor swapped_last_two(const Tensor& tensor) {
  Shape shape = tensor.shape();
  Shape strides(shape.size());
  for (int dim = 0; dim < tensor.dimensions(); ++dim) strides[dim] = stride_of(shape, dim);
  std::swap(shape.back(), shape[shape.size() - 2]);
  std::swap(strides.back(), strides[shape.size() - 2]);
  return strided(tensor.flattened(), shape, strides, 0);
}

std::optional<Finding> transposing_cause(const Tensor& expected, const Tensor& actual) {
  if (actual.dimensions() < 2 || actual.size() == 0) return std::nullopt;
  const Tensor turned = swapped_last_two(actual);
  if (turned.shape() != expected.shape() ||
      !same_after_cast(first_elements(expected, 1024), first_elements(turned, 1024)) ||
      !same_after_cast(expected, turned))
    return std::nullopt;
  return Finding{Cause::shard_order,
                 "it is the expected tensor, transposed",
                 {},
                 "Transpose it. nn.Linear keeps [out, in], and Conv1D and many kernels [in, out]."};
}

}  // namespace

std::optional<Finding> reshaping_cause(const Tensor& expected, const Tensor& actual) {
  if (auto finding = transposing_cause(expected, actual)) return finding;
  if (expected.dimensions() != actual.dimensions()) return std::nullopt;
  const auto dim = static_cast<int>(std::ranges::mismatch(expected.shape(), actual.shape()).in1 -
                                    expected.shape().begin());
  if (dim == expected.dimensions()) return std::nullopt;
  const bool is_longer = actual.extent(dim) > expected.extent(dim);
  const Tensor& longer = is_longer ? actual : expected;
  const Tensor& shorter = is_longer ? expected : actual;
  const Index added = longer.extent(dim) - shorter.extent(dim);
  const bool agrees =
      shorter.size() > 0 && same_after_cast(slice(longer, dim, {0, shorter.extent(dim)}), shorter);
  if (!agrees) return std::nullopt;
  const bool has_zeros = is_blank(slice(longer, dim, {shorter.extent(dim), added}));
  // One rank's shard also equals the start of the whole.
  if (!is_longer && !has_zeros && added >= shorter.extent(dim)) return std::nullopt;
  return Finding{
      Cause::padding,
      fmt::format(
          "the values agree, but the {} side is padded from {} to {} along dimension {}{}, as a "
          "vocabulary is",
          is_longer ? "actual" : "expected", shorter.extent(dim), longer.extent(dim), dim,
          has_zeros ? " with zeros" : ""),
      {{"size", static_cast<double>(added)}}};
}

std::optional<Finding> cast_cause(const Tensor& expected, const Tensor& actual) {
  if (!is_float(expected.dtype()) || !is_float(actual.dtype())) return std::nullopt;
  const std::array<DType, 7> dtypes{actual.dtype(), expected.dtype(), DType::fp32, DType::fp16,
                                    DType::bf16,    DType::e4m3,      DType::e5m2};
  for (const DType dtype : dtypes) {
    for (const bool is_actual : {true, false}) {
      const Tensor& wide = is_actual ? expected : actual;
      const Tensor& narrow = is_actual ? actual : expected;
      if (dtype == wide.dtype() || bytes_of(dtype) > bytes_of(wide.dtype())) continue;
      const Tensor rounded = converted(converted(wide, dtype), narrow.dtype());
      if (!bitwise_equal(first_elements(rounded, 1024), first_elements(narrow, 1024)) ||
          !bitwise_equal(rounded, narrow))
        continue;
      return Finding{Cause::low_precision_operands,
                     fmt::format("the {} side has the other's values, cast to {}",
                                 is_actual ? "actual" : "expected", name_of(dtype)),
                     {{"mantissa_bits", format_of(dtype).fraction_bits}},
                     "Save and load it in the wider dtype, unless that cast is intended."};
    }
  }
  return std::nullopt;
}

std::optional<Reordering> reordering_of(const Tensor& expected, const Tensor& actual) {
  // These hashes are of fp32 values.
  if (!is_float(expected.dtype()) || !is_float(actual.dtype())) return std::nullopt;
  const DType dtype = coarser(expected.dtype(), actual.dtype());
  const Tensor own = converted(expected, dtype);
  const Tensor other = converted(actual, dtype);
  if (unordered_hash(own) != unordered_hash(other)) return std::nullopt;
  if (auto finding = transposing_cause(own, other)) return Reordering{*finding, true};
  for (int dim = 0; dim < own.dimensions() && own.extent(dim) <= kMostHashedSlices; ++dim) {
    const auto own_hashes = slice_hashes(own, dim);
    const auto other_hashes = slice_hashes(other, dim);
    if (own_hashes == other_hashes) return std::nullopt;
    if (auto finding = rotary_order(own_hashes, other_hashes)) return Reordering{*finding, true};
    if (const auto origins = order_of_slices(own_hashes, other_hashes, 8))
      return Reordering{
          {Cause::shard_order,
           fmt::format("along dimension {} it holds the expected one's {}", dim, *origins),
           {},
           "Join the shards in rank order. In a fused weight, such as QKV or gate and up, "
           "join each section's shards first."},
          true};
  }
  return Reordering{{Cause::shard_order,
                     "it has the right values, in another order",
                     {},
                     "Look for a reshape where a permute belongs, or shards that were joined along "
                     "another dimension."}};
}

std::optional<Finding> misplacing_cause(const std::string& name, const TensorMap& expected,
                                        const TensorMap& actual, const ContentIndex& index) {
  const Tensor& held = actual.at(name);
  Strings origins = is_uniform(held) ? Strings{} : index.find(held);
  std::erase(origins, name);
  if (origins.empty()) return std::nullopt;
  const std::string& origin = origins.front();
  const auto there = actual.find(origin);
  if (there != actual.end() && same_after_cast(expected.at(origin), there->second))
    return Finding{
        Cause::aliased_weight,
        fmt::format("it is {}, which is stored twice", origin),
        {},
        "Check the index with which each layer is read or written, and any weight tying."};
  const bool is_exchange =
      there != actual.end() && same_after_cast(expected.at(name), there->second);
  return Finding{
      Cause::shard_order,
      fmt::format(fmt::runtime(is_exchange ? "it and {} are exchanged" : "it is the expected {}"),
                  origin),
      {},
      "Check how layers, stages and experts are numbered. Sort file names as numbers."};
}

}  // namespace shardiff
