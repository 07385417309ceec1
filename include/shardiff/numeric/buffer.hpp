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

// What `ulimit -v` still leaves. Infinite without such a limit.
[[nodiscard]] double address_space_left();

// What this process can still use: the least of free memory, its cgroup's cap and its own limit.
[[nodiscard]] double available_memory();

// Refuses work that needs more than that.
void require_memory(double bytes, std::string_view what);

}  // namespace shardiff
