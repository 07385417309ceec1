#include "shardiff/numeric/hash.hpp"

#define XXH_INLINE_ALL
#include <fmt/format.h>
#include <xxhash.h>

#include "shardiff/numeric/parallel.hpp"

namespace shardiff {
namespace {

std::string hash_text(std::uint64_t hash) { return fmt::format("{:016x}", hash); }

}  // namespace

std::uint64_t hash_bytes(const void* data, Index size) {
  return XXH3_64bits(data, static_cast<std::size_t>(size));
}

std::string combine_run_hashes(const std::vector<std::uint64_t>& runs) {
  return hash_text(hash_bytes(runs.data(), std::ssize(runs) * Index{sizeof(std::uint64_t)}));
}

std::string hash_of(const Tensor& tensor) {
  std::vector<std::uint64_t> runs(ceil_div(tensor.size(), kHashRun));
  parallel_runs(tensor.size(), kHashRun, [&](Index begin, Index count) {
    std::vector<std::byte> scratch;
    runs[begin / kHashRun] =
        hash_bytes(tensor.bytes(begin, count, scratch), count * bytes_of(tensor.dtype()));
  });
  return combine_run_hashes(runs);
}

std::string hash_of(std::string_view text) {
  return hash_text(hash_bytes(text.data(), std::ssize(text)));
}

}  // namespace shardiff
