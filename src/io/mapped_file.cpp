#include "shardiff/io/mapped_file.hpp"

#include <sys/mman.h>
#include <sys/stat.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>

#include "shardiff/numeric/error.hpp"

namespace shardiff {

Bytes Bytes::part(Index offset, Index length, std::string_view what) const {
  if (offset < 0 || length < 0 || offset > size || length > size - offset) {
    throw InputError(
        "truncated or damaged: {} needs {} bytes at offset {}, and there are {} in all. Save or "
        "copy the file again",
        what, length, offset, size);
  }
  return {{data, data.get() + offset}, length};
}

std::string_view Bytes::text() const {
  return {reinterpret_cast<const char*>(data.get()), static_cast<std::size_t>(size)};
}

std::uint64_t Bytes::little_endian(Index offset, Index length, std::string_view what) const {
  std::uint64_t value = 0;
  std::memcpy(&value, part(offset, length, what).data.get(), static_cast<std::size_t>(length));
  return value;
}

Tensor Bytes::as_tensor(DType dtype, const Shape& shape, std::string_view what) const {
  return {dtype, shape, part(0, element_count(shape) * bytes_of(dtype), what).data};
}

Bytes map_descriptor(int descriptor, const std::string& name) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0 || !S_ISREG(status.st_mode)) {
    throw InputError("cannot read {}: it is not a regular file", name);
  }
  if (status.st_size == 0) return {};
  const auto length = static_cast<std::size_t>(status.st_size);
  void* start = mmap(nullptr, length, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (start == MAP_FAILED) throw InputError("cannot map {}: {}", name, std::strerror(errno));
  return {{static_cast<const std::byte*>(start), [=](const std::byte*) { munmap(start, length); }},
          status.st_size};
}

Bytes bytes_holding(std::string text) {
  const auto owner = std::make_shared<const std::string>(std::move(text));
  return {{owner, reinterpret_cast<const std::byte*>(owner->data())}, std::ssize(*owner)};
}

Bytes map_file(const std::string& path) {
  static std::map<std::string, Bytes> drained;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (const auto found = drained.find(path); found != drained.end()) return found->second;
  const FileHandle file(std::fopen(system_path(path).c_str(), "rbe"), std::fclose);
  if (!file) throw InputError("cannot read {}: {}", path, std::strerror(errno));
  struct stat status{};
  if (fstat(fileno(file.get()), &status) != 0 || !S_ISFIFO(status.st_mode))
    return map_descriptor(fileno(file.get()), path);

  const FileHandle copy(std::tmpfile(), std::fclose);
  std::array<char, 65536> block;
  for (bool is_whole = false; !is_whole;) {
    const std::size_t got = std::fread(block.data(), 1, block.size(), file.get());
    if (!copy || std::ferror(file.get()) != 0 ||
        std::fwrite(block.data(), 1, got, copy.get()) != got || std::fflush(copy.get()) != 0)
      throw InputError("cannot copy {} into a temporary file: {}", path, std::strerror(errno));
    is_whole = got < block.size();
  }
  return drained[path] = map_descriptor(fileno(copy.get()), path);
}

void require_header_within_limit(std::uint64_t size) {
  if (size > kMaxHeaderBytes)
    throw InputError("its header claims {} bytes; the limit is 100 MB", size);
}

}  // namespace shardiff
