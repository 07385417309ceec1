#include "conversion.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <mutex>

#include "shardiff/numeric/parallel.hpp"
#include "shardiff/numeric/rounding.hpp"
#include "shardiff/numeric/text.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {
namespace {

constexpr Index kMostHashedSlices = Index{1} << 21;
constexpr Index kLargestHead = 1024;

std::uint64_t scrambled(std::uint64_t bits) {
  bits = (bits ^ (bits >> 31U)) * 0x9e3779b97f4a7c15U;
  return (bits ^ (bits >> 29U)) * 0xbf58476d1ce4e5b9U;
}

// Calls `use` with each run's first position and values, on several threads.
void for_each_run(const Tensor& tensor,
                  const std::function<void(Index, const std::vector<float>&)>& use) {
  parallel_runs(tensor.size(), kGrain, [&](Index begin, Index count) {
    std::vector<float> values(count);
    tensor.read(begin, count, values.data());
    use(begin, values);
  });
}

// The same for the same values in any order.
std::uint64_t unordered_hash(const Tensor& tensor) {
  std::atomic<std::uint64_t> total = 0;
  for_each_run(tensor, [&](Index /*begin*/, const std::vector<float>& values) {
    std::uint64_t sum = 0;
    for (const float value : values) sum += scrambled(same_bits<std::uint32_t>(value) + 1ULL);
    total += sum;
  });
  return total;
}

// A hash of each row, column or other slice, which does not depend on where that lies.
std::vector<std::uint64_t> slice_hashes(const Tensor& tensor, int dim) {
  const Index inner = stride_of(tensor.shape(), dim);
  const Index extent = tensor.extent(dim);
  std::vector<std::uint64_t> hashes(extent);
  std::mutex mutex;
  for_each_run(tensor, [&](Index begin, const std::vector<float>& values) {
    Index within = begin % inner;
    Index index = begin / inner % extent;
    Index outer = begin / inner / extent;
    const std::scoped_lock lock(mutex);
    for (const float value : values) {
      const auto place = static_cast<std::uint64_t>((outer * inner) + within);
      hashes[index] += scrambled(scrambled(place + 1) + same_bits<std::uint32_t>(value));
      if (++within < inner) continue;
      within = 0;
      if (++index < extent) continue;
      index = 0;
      ++outer;
    }
  });
  return hashes;
}

// For each of the actual slices, the expected one that it is. Equal ones are taken in runs.
std::optional<std::vector<Index>> origins_of(const std::vector<std::uint64_t>& expected,
                                             const std::vector<std::uint64_t>& actual) {
  std::vector<std::pair<std::uint64_t, Index>> sorted;
  sorted.reserve(expected.size());
  for (const std::uint64_t hash : expected) sorted.emplace_back(hash, std::ssize(sorted));
  std::ranges::sort(sorted);
  std::vector<Index> origins;
  for (const std::uint64_t hash : actual) {
    auto found =
        std::ranges::lower_bound(sorted, std::pair(hash, origins.empty() ? 0 : origins.back() + 1));
    if (found == sorted.end() || found->first != hash)
      found = std::ranges::lower_bound(sorted, std::pair(hash, Index{0}));
    if (found == sorted.end() || found->first != hash) return std::nullopt;
    origins.push_back(found->second);
  }
  return origins;
}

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

std::string origins_text(const std::vector<Index>& origins) {
  Strings runs;
  for (std::size_t first = 0, last = 0; first < origins.size(); first = ++last) {
    while (last + 1 < origins.size() && origins[last + 1] == origins[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(origins[first])
                                 : fmt::format("{}-{}", origins[first], origins[last]));
  }
  return listed(runs, 8);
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
    if (const auto origins = origins_of(own_hashes, other_hashes))
      return Reordering{
          {Cause::shard_order,
           fmt::format("along dimension {} it holds the expected one's {}", dim,
                       origins_text(*origins)),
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
