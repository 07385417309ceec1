#include "shardiff/numeric/buffer.hpp"

#include <sys/mman.h>

#include <cstdlib>
#include <new>

namespace shardiff {

std::shared_ptr<std::byte> allocate_bytes(Index size) {
  constexpr Index kHugePage = Index{2} << 20;
  const bool large = size >= 4 * kHugePage;
  const Index alignment = large ? kHugePage : 64;
  const auto rounded = static_cast<std::size_t>(round_up(size + 1, alignment));
  void* memory = std::aligned_alloc(static_cast<std::size_t>(alignment), rounded);
  if (memory == nullptr) throw std::bad_alloc();
  // Faulting in small pages takes longer than most of the work that is done on them.
  if (large) madvise(memory, rounded, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), std::free};
}

}  // namespace shardiff
