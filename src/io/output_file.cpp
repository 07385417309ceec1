#include "shardiff/io/output_file.hpp"

#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <filesystem>
#include <utility>

#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

std::array<std::atomic<const OutputFile*>, 2048> open_drafts;  // room for a file for every rank
std::atomic<bool> committing_together = false;

void swap_draft(const OutputFile* from, const OutputFile* to) {
  for (auto& slot : open_drafts) {
    if (const OutputFile* expected = from; slot.compare_exchange_strong(expected, to)) return;
  }
}

}  // namespace

OutputFile::OutputFile(std::string path) : path_(std::move(path)) {
  if (path_.empty()) throw InputError("cannot write to a file with an empty name");
  if (path_ == "-") {
    path_ = "standard output";
    file_ = FileHandle(stdout, std::fflush);
    return;
  }
  std::error_code error;
  const auto status = std::filesystem::status(path_, error);
  if (std::filesystem::exists(status) && !std::filesystem::is_regular_file(status)) {
    file_.reset(std::fopen(path_.c_str(), "wbe"));
    if (!file_) fail();
    return;
  }
  // Renaming onto a symbolic link would replace the link, not the file.
  destination_ =
      std::filesystem::exists(status) ? std::filesystem::canonical(path_).string() : path_;
  draft_ = fmt::format("{}.{}.part", destination_, getpid());
  // The draft is made again for the first write, so that even a SIGKILL before then leaves nothing.
  open_draft();
  remove_draft();
}

OutputFile::~OutputFile() {
  if (!draft_.empty()) remove_draft();
}

void OutputFile::open_draft() {
  swap_draft(nullptr, this);
  file_.reset(std::fopen(draft_.c_str(), "wbe"));
  if (file_) return;
  swap_draft(this, nullptr);
  fail();
}

void OutputFile::remove_draft() {
  file_.reset();
  unlink(draft_.c_str());
  swap_draft(this, nullptr);
}

void OutputFile::fail() const {
  throw InputError("cannot write {}: {}{}", path_, std::strerror(errno),
                   errno == EPIPE ? "" : ". Choose another path");
}

void OutputFile::write(std::string_view bytes) {
  if (!file_) open_draft();
  if (!bytes.empty() && std::fwrite(bytes.data(), 1, bytes.size(), file_.get()) != bytes.size())
    fail();
}

void OutputFile::close() {
  if (std::exchange(closed_, true)) return;
  if (!file_) open_draft();
  if (file_.get_deleter()(file_.release()) != 0) fail();
}

void OutputFile::commit() {
  close();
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

void commit_together(std::list<OutputFile>& files) {
  for (auto& file : files) file.close();
  committing_together = true;
  for (auto& file : files) file.commit();
  committing_together = false;
}

void settle_drafts() noexcept {
  for (const auto& slot : open_drafts) {
    const OutputFile* file = slot;
    if (file == nullptr) continue;
    if (committing_together && file->closed_)
      std::rename(file->draft_.c_str(), file->destination_.c_str());
    unlink(file->draft_.c_str());
  }
}

}  // namespace shardiff
