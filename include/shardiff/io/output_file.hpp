#pragma once

#include <string>
#include <string_view>

#include "shardiff/io/mapped_file.hpp"

namespace shardiff {

// A file that appears whole or not at all. Opening it proves that the path can be written, so do
// that before long work. "-" is standard output; a device or pipe is written in place.
class OutputFile {
 public:
  explicit OutputFile(std::string path);
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  void write(std::string_view bytes);
  // Finishes the draft without putting it in place, so that several files can appear together.
  void close();
  void commit();

 private:
  void open_draft();
  void remove_draft();
  [[noreturn]] void fail() const;

  std::string path_;
  std::string destination_;
  std::string draft_;  // empty for a file that is written in place
  FileHandle file_{nullptr, std::fclose};
  bool closed_ = false;
};

void write_file(const std::string& path, std::string_view text);
void make_folder(const std::string& path);

// Removes the drafts of open OutputFiles. Safe in a signal handler.
void discard_drafts() noexcept;

}  // namespace shardiff
