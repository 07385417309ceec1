#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardiff/numeric/tensor.hpp"

namespace shardiff {

// A tensor's hash is XXH3-64 of the XXH3-64 hashes of its runs of this many elements, so that
// threads can share the work. Reports hold these hashes: the definition cannot change.
inline constexpr Index kHashRun = Index{1} << 17;

[[nodiscard]] std::uint64_t hash_bytes(const void* data, Index size);
[[nodiscard]] std::string combine_run_hashes(const std::vector<std::uint64_t>& runs);
[[nodiscard]] std::string hash_of(const Tensor& tensor);
[[nodiscard]] std::string hash_of(std::string_view text);

}  // namespace shardiff
