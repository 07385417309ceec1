#pragma once

#include <cstddef>
#include <memory>

#include "shardiff/numeric/dtype.hpp"

namespace shardiff {

[[nodiscard]] std::shared_ptr<std::byte> allocate_bytes(Index size);

// Uninitialised scratch memory. A std::vector would first fill gigabytes with zeros.
template <class T>
class Buffer {
 public:
  explicit Buffer(Index size) : bytes_(allocate_bytes(size * Index{sizeof(T)})) {}
  [[nodiscard]] T* data() const { return reinterpret_cast<T*>(bytes_.get()); }
  T& operator[](Index i) const { return data()[i]; }

 private:
  std::shared_ptr<std::byte> bytes_;
};

}  // namespace shardiff
