#pragma once

#include <list>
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
  friend void settle_drafts() noexcept;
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

// Not even a signal leaves some of them old and some new.
void commit_together(std::list<OutputFile>& files);

// Removes the drafts of open OutputFiles, or finishes commit_together. Safe in a signal handler.
void settle_drafts() noexcept;

}  // namespace shardiff
