#pragma once

#include <cstddef>
#include <memory>

#include "shardiff/numeric/dtype.hpp"

namespace shardiff {

[[nodiscard]] std::shared_ptr<std::byte> allocate_bytes(Index size);

// As allocate_bytes, but it may be memory that an earlier borrower has finished with.
[[nodiscard]] std::shared_ptr<std::byte> borrow_bytes(Index size);

// While one lives, large blocks that borrow_bytes gave are kept for the next borrower. The kernel
// clears each fresh page, which would be a tenth of the time of a large linear layer.
class ScopedScratchReuse {
 public:
  ScopedScratchReuse();
  ~ScopedScratchReuse();
  ScopedScratchReuse(const ScopedScratchReuse&) = delete;
  ScopedScratchReuse& operator=(const ScopedScratchReuse&) = delete;
};

// Uninitialised scratch memory. A std::vector would first fill gigabytes with zeros.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index size) : bytes_(borrow_bytes(size * Index{sizeof(T)})) {}
  [[nodiscard]] T* data() const { return reinterpret_cast<T*>(bytes_.get()); }
  T& operator[](Index i) const { return data()[i]; }

 private:
  std::shared_ptr<std::byte> bytes_;
};

}  // namespace shardiff
