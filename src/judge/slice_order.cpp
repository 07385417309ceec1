#include "shardiff/judge/slice_order.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "shardiff/numeric/compiler.hpp"
#include "shardiff/numeric/parallel.hpp"
#include "shardiff/numeric/rounding.hpp"
#include "shardiff/numeric/text.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {
namespace {

std::uint64_t scrambled(std::uint64_t bits) {
  bits = (bits ^ (bits >> 31U)) * 0x9e3779b97f4a7c15U;
  return (bits ^ (bits >> 29U)) * 0xbf58476d1ce4e5b9U;
}

// The product of two 32-bit mixes, since few processors multiply 64-bit vectors quickly.
SHARDIFF_VECTORISED std::uint64_t hash_of_values(const Tensor& tensor, Index begin, Index count) {
  std::array<float, 2048> values;
  std::uint64_t total = 0;
  for (Index done = 0; done < count; done += std::ssize(values)) {
    const Index length = std::min(std::ssize(values), count - done);
    tensor.read(begin + done, length, values.data());
    for (Index i = 0; i < length; ++i) {
      const auto bits = same_bits<std::uint32_t>(values[i]) + 1;
      const std::uint32_t first = (bits ^ (bits >> 16U)) * 0x7feb352dU;
      const std::uint32_t second = (first ^ (first >> 15U)) * 0x846ca68bU;
      total += std::uint64_t{first ^ (first >> 13U)} * (second ^ (second >> 16U));
    }
  }
  return total;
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

}  // namespace

std::uint64_t unordered_hash(const Tensor& tensor) {
  std::atomic<std::uint64_t> total = 0;
  parallel_runs(tensor.size(), kGrain,
                [&](Index begin, Index count) { total += hash_of_values(tensor, begin, count); });
  return total;
}

std::vector<std::uint64_t> slice_hashes(const Tensor& tensor, int dim) {
  const Index inner = stride_of(tensor.shape(), dim);
  const Index extent = tensor.extent(dim);
  std::vector<std::uint64_t> hashes(extent);
  std::mutex mutex;
  for_each_run(tensor, [&](Index begin, const std::vector<float>& values) {
    const Index first = begin / inner % extent;
    // Of the slices that this run touches, from its first on.
    std::vector<std::uint64_t> own(std::min(extent, (std::ssize(values) / inner) + 2));
    Index within = begin % inner;
    Index index = first;
    Index outer = begin / inner / extent;
    for (const float value : values) {
      const auto place = static_cast<std::uint64_t>((outer * inner) + within);
      own[index - first + (index < first ? extent : 0)] +=
          scrambled(scrambled(place + 1) + same_bits<std::uint32_t>(value));
      if (++within < inner) continue;
      within = 0;
      if (++index < extent) continue;
      index = 0;
      ++outer;
    }
    const std::scoped_lock lock(mutex);
    for (Index i = 0; i < std::ssize(own); ++i) hashes[(first + i) % extent] += own[i];
  });
  return hashes;
}

std::optional<std::string> order_of_slices(const std::vector<std::uint64_t>& expected,
                                           const std::vector<std::uint64_t>& actual,
                                           std::size_t most_runs) {
  const auto found = origins_of(expected, actual);
  if (!found) return std::nullopt;
  const std::vector<Index>& origins = *found;
  Strings runs;
  for (std::size_t first = 0, last = 0; first < origins.size(); first = ++last) {
    while (last + 1 < origins.size() && origins[last + 1] == origins[last] + 1) ++last;
    runs.push_back(first == last ? std::to_string(origins[first])
                                 : fmt::format("{}-{}", origins[first], origins[last]));
  }
  return listed(runs, most_runs);
}

}  // namespace shardiff
