#include "shardiff/io/files.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>

#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

std::array<std::atomic<const char*>, 8> open_drafts;

void swap_draft(const char* from, const char* to) {
  for (auto& slot : open_drafts) {
    if (const char* expected = from; slot.compare_exchange_strong(expected, to)) return;
  }
}

}  // namespace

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

Bytes map_file(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) throw InputError("cannot read {}: {}", path, std::strerror(errno));
  const FileHandle closer(fdopen(descriptor, "rb"), std::fclose);
  return map_descriptor(descriptor, path);
}

void require_header_within_limit(std::uint64_t size) {
  if (size > kMaxHeaderBytes)
    throw InputError("its header claims {} bytes; the limit is 100 MB", size);
}

std::string read_text(const std::string& path) {
  const FileHandle file(std::fopen(path.c_str(), "rb"), std::fclose);
  std::string text;
  std::array<char, 65536> block;
  while (file && std::feof(file.get()) == 0 && std::ferror(file.get()) == 0) {
    text.append(block.data(), std::fread(block.data(), 1, block.size(), file.get()));
    if (std::ssize(text) > kMaxHeaderBytes)
      throw InputError("cannot read {}: the limit is 100 MB", path);
  }
  if (!file || std::ferror(file.get()) != 0)
    throw InputError("cannot read {}: {}", path, std::strerror(errno));
  return text;
}

OutputFile::OutputFile(std::string path) : path_(std::move(path)) {
  if (path_ == "-") {
    path_ = "standard output";
    file_ = FileHandle(stdout, std::fflush);
    return;
  }
  std::error_code error;
  const auto status = std::filesystem::status(path_, error);
  if (std::filesystem::exists(status) && !std::filesystem::is_regular_file(status)) {
    file_.reset(std::fopen(path_.c_str(), "wbe"));
  } else {
    // Renaming onto a symbolic link would replace the link, not the file.
    destination_ =
        std::filesystem::exists(status) ? std::filesystem::canonical(path_).string() : path_;
    draft_ = fmt::format("{}.{}.part", destination_, getpid());
    file_.reset(std::fopen(draft_.c_str(), "wbe"));
    if (file_) swap_draft(nullptr, draft_.c_str());
  }
  if (!file_) fail();
}

OutputFile::~OutputFile() {
  if (draft_.empty()) return;
  unlink(draft_.c_str());
  swap_draft(draft_.c_str(), nullptr);
}

void OutputFile::fail() const {
  throw InputError("cannot write {}: {}{}", path_, std::strerror(errno),
                   errno == EPIPE ? "" : ". Choose another path");
}

void OutputFile::write(std::string_view bytes) {
  if (!bytes.empty() && std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size())
    fail();
}

void OutputFile::commit() {
  if (file_.get_deleter()(file_.release()) != 0) fail();
  if (!draft_.empty() && std::rename(draft_.c_str(), destination_.c_str()) != 0) fail();
}

void write_file(const std::string& path, std::string_view text) {
  OutputFile file(path);
  file.write(text);
  file.commit();
}

void make_folder(const std::string& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  if (error || access(path.c_str(), W_OK) != 0) {
    throw InputError("cannot write to the folder {}: {}. Choose another path", path,
                     error ? error.message() : std::strerror(errno));
  }
}

void discard_drafts() noexcept {
  for (const auto& slot : open_drafts) {
    if (const char* path = slot) unlink(path);
  }
}

}  // namespace shardiff
