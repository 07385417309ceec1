#pragma once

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
  [[nodiscard]] std::string_view text() const;
  [[nodiscard]] std::uint64_t little_endian(Index offset, Index length,
                                            std::string_view what) const;
  [[nodiscard]] Tensor as_tensor(DType dtype, const Shape& shape, std::string_view what) const;
};

[[nodiscard]] Bytes map_file(const std::string& path);
[[nodiscard]] Bytes map_descriptor(int descriptor, const std::string& name);

inline constexpr Index kMaxHeaderBytes = 100'000'000;
void require_header_within_limit(std::uint64_t size);

// Reads a config, report or log. Pipes work too.
[[nodiscard]] std::string read_text(const std::string& path);

using FileHandle = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

// A file that appears whole or not at all. Opening it proves that the path can be written, so do
// that before long work. "-" is standard output; a device or pipe is written in place.
class OutputFile {
 public:
  explicit OutputFile(std::string path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(std::string_view bytes);
  void commit();

 private:
  [[noreturn]] void fail() const;

  std::string path_;
  std::string destination_;
  std::string draft_;
  FileHandle file_{nullptr, std::fclose};
};

void write_file(const std::string& path, std::string_view text);
void make_folder(const std::string& path);

// Removes the drafts of open OutputFiles. Safe in a signal handler.
void discard_drafts() noexcept;

}  // namespace shardiff
