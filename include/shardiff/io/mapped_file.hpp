#pragma once

#include <algorithm>
#include <cstdio>
#include <memory>
#include <string>
#include <string_view>

#include "shardiff/numeric/tensor.hpp"

namespace shardiff {

// A run of bytes that keeps its mapping alive. Every cut is checked against its end.
struct Bytes {
  std::shared_ptr<const std::byte> data;
  Index size = 0;

  [[nodiscard]] Bytes part(Index offset, Index length, std::string_view what) const;
  [[nodiscard]] Bytes from(Index offset, std::string_view what) const {
    return part(offset, size - std::clamp<Index>(offset, 0, size), what);
  }
  [[nodiscard]] std::string_view text() const;
  [[nodiscard]] std::uint64_t little_endian(Index offset, Index length,
                                            std::string_view what) const;
  [[nodiscard]] Tensor as_tensor(DType dtype, const Shape& shape, std::string_view what) const;
};

// "-" is the standard input.
[[nodiscard]] inline std::string system_path(const std::string& path) {
  return path == "-" ? "/dev/stdin" : path;
}

// A pipe is copied to a temporary file, and gives the same bytes when it is asked for again.
[[nodiscard]] Bytes map_file(const std::string& path);
[[nodiscard]] Bytes bytes_holding(std::string text);
[[nodiscard]] Bytes map_descriptor(int descriptor, const std::string& name);

inline constexpr Index kMaxHeaderBytes = 100'000'000;
void require_header_within_limit(std::uint64_t size);

using FileHandle = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

}  // namespace shardiff
