#include <archive.h>
#include <archive_entry.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "shardiff/io/tensor_file.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

[[noreturn]] void throw_zip_error(archive* reader) {
  const char* reason = archive_error_string(reader);
  throw InputError("its zip archive is truncated or damaged ({}). Save or copy the file again",
                   trimmed(reason != nullptr ? reason : "no reason given"));
}

// Compressed members are inflated into one unnamed temporary file and mapped like any other
// data, so their size does not count against memory.
class Spill {
 public:
  void inflate(archive* reader, const std::string& name) {
    if (!file_) file_.reset(std::tmpfile());
    std::array<char, 65536> block;
    const Index begin = size_;
    for (la_ssize_t got = 0; (got = archive_read_data(reader, block.data(), block.size())) != 0;
         size_ += got) {
      if (got < 0) throw_zip_error(reader);
      const auto length = static_cast<std::size_t>(got);
      require(file_ && std::fwrite(block.data(), 1, length, file_.get()) == length);
    }
    members_[name] = {begin, size_ - begin};
  }

  void add_members_to(Archive& members) {
    if (!file_) return;
    require(std::fflush(file_.get()) == 0);
    const Bytes all = map_descriptor(fileno(file_.get()), "a temporary file");
    for (const auto& [name, place] : members_)
      members[name] = all.part(place.first, place.second, name);
  }

 private:
  static void require(bool written) {
    if (!written)
      throw InputError("cannot inflate it into a temporary file: {}", std::strerror(errno));
  }

  FileHandle file_{nullptr, std::fclose};
  Index size_ = 0;
  std::map<std::string, std::pair<Index, Index>> members_;
};

}  // namespace

Archive open_zip(const Bytes& bytes) {
  const std::unique_ptr<archive, int (*)(archive*)> reader(archive_read_new(), archive_read_free);
  archive_read_support_format_zip_seekable(reader.get());
  if (archive_read_open_memory(reader.get(), bytes.data.get(),
                               static_cast<std::size_t>(bytes.size)) != ARCHIVE_OK) {
    throw_zip_error(reader.get());
  }
  Archive members;
  Spill spill;
  archive_entry* entry = nullptr;
  for (int status = 0; (status = archive_read_next_header(reader.get(), &entry)) != ARCHIVE_EOF;) {
    if (status < ARCHIVE_WARN) throw_zip_error(reader.get());
    const char* name = archive_entry_pathname(entry);
    if (name == nullptr) throw_zip_error(reader.get());
    if (archive_entry_filetype(entry) == AE_IFDIR) continue;
    if (std::string_view(archive_format_name(reader.get())).ends_with("(uncompressed)")) {
      // Just after a header, the count of bytes consumed is the offset of the member's data.
      members[name] =
          bytes.part(archive_filter_bytes(reader.get(), 0), archive_entry_size(entry), name);
    } else {
      spill.inflate(reader.get(), name);
    }
  }
  spill.add_members_to(members);
  return members;
}

}  // namespace shardiff
