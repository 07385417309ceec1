#include <archive.h>
#include <archive_entry.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <clocale>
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

// libarchive gives no name that the thread's locale cannot spell.
class Utf8Locale {
 public:
  Utf8Locale() {
    static const locale_t kUtf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
    before_ = uselocale(kUtf8);
  }
  ~Utf8Locale() { uselocale(before_); }
  Utf8Locale(const Utf8Locale&) = delete;
  Utf8Locale& operator=(const Utf8Locale&) = delete;

 private:
  locale_t before_;
};

// An archive ends with a record that has its directory's size, and the directory's offset from
// the archive's own start. Together they tell where that is.
Index start_of_last_zip(const Bytes& bytes) {
  constexpr Index kRecord = 22;
  constexpr Index kLocator = 20;
  constexpr Index kWideRecord = 56;
  const Index earliest = std::max<Index>(bytes.size - kRecord - 0xffff, 0);
  const auto field = [&](Index at, Index length) {
    return static_cast<Index>(bytes.little_endian(at, length, "its zip directory") % (1ULL << 60U));
  };
  const auto has = [&](Index at, std::string_view mark) {
    return at >= 0 && bytes.text().substr(at).starts_with(mark);
  };
  for (Index at = bytes.size - kRecord; at >= earliest; --at) {
    if (!has(at, "PK\x05\x06") || at + kRecord + field(at + 20, 2) != bytes.size) continue;
    const Index wide = at - kLocator - kWideRecord;
    const Index start = has(at - kLocator, "PK\x06\x07") && has(wide, "PK\x06\x06")
                            ? wide - field(wide + 40, 8) - field(wide + 48, 8)
                            : at - field(at + 12, 4) - field(at + 16, 4);
    if (has(start, "PK")) return start;
  }
  throw InputError(
      "its zip archive is truncated or damaged, or other bytes follow it. Save or copy the file "
      "again");
}

}  // namespace

std::vector<Bytes> split_zips(const Bytes& bytes) {
  std::vector<Bytes> zips;
  for (Bytes rest = bytes; rest.size > 0;) {
    const Index start = start_of_last_zip(rest);
    zips.push_back(rest.from(start, "a zip archive"));
    rest.size = start;
  }
  std::ranges::reverse(zips);
  return zips;
}

Archive open_zip(const Bytes& bytes) {
  const Utf8Locale locale;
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
    if (!members.try_emplace(name).second) throw InputError("it has two members called '{}'", name);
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
