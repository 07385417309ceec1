#include "shardiff/numeric/buffer.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>
#include <new>

namespace shardiff {
namespace {

constexpr Index kHugePage = Index{2} << 20;
constexpr Index kLargeBlock = 4 * kHugePage;
constexpr std::size_t kMostKeptBlocks = 4;  // a GEMM's operands, its total and one slice

// A block is idle while the pool is its only owner.
struct ScratchPool {
  std::mutex lock;
  Index scopes = 0;
  std::multimap<Index, std::shared_ptr<std::byte>> by_size;
};

ScratchPool& scratch_pool() {
  static ScratchPool pool;
  return pool;
}

}  // namespace

std::shared_ptr<std::byte> allocate_bytes(Index size) {
  const bool large = size >= kLargeBlock;
  const Index alignment = large ? kHugePage : 64;
  const auto rounded = static_cast<std::size_t>(round_up(size + 1, alignment));
  void* memory = std::aligned_alloc(static_cast<std::size_t>(alignment), rounded);
  if (memory == nullptr) throw std::bad_alloc();
  // Faulting in small pages takes longer than most of the work that is done on them.
  if (large) madvise(memory, rounded, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), std::free};
}

std::shared_ptr<std::byte> borrow_bytes(Index size) {
  if (size < kLargeBlock) return allocate_bytes(size);
  ScratchPool& pool = scratch_pool();
  const std::scoped_lock hold(pool.lock);
  if (pool.scopes == 0) return allocate_bytes(size);
  const auto is_idle = [](const auto& entry) { return entry.second.use_count() == 1; };
  // A small request must not take the block that a large one is about to need.
  const auto too_large = pool.by_size.upper_bound(2 * size);
  const auto found = std::find_if(pool.by_size.lower_bound(size), too_large, is_idle);
  if (found != too_large) return found->second;
  // Sizes that come only once, as in a block's many layers, would otherwise pile up.
  if (pool.by_size.size() >= kMostKeptBlocks) std::erase_if(pool.by_size, is_idle);
  return pool.by_size.emplace(size, allocate_bytes(size))->second;
}

ScopedScratchReuse::ScopedScratchReuse() {
  const std::scoped_lock hold(scratch_pool().lock);
  ++scratch_pool().scopes;
}

ScopedScratchReuse::~ScopedScratchReuse() {
  const std::scoped_lock hold(scratch_pool().lock);
  if (--scratch_pool().scopes == 0) scratch_pool().by_size.clear();
}

}  // namespace shardiff
