#include "shardiff/io/text_file.hpp"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

#include "shardiff/io/mapped_file.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

void for_each_block(const std::string& path, const std::function<void(std::string_view)>& use) {
  const FileHandle file(std::fopen(system_path(path).c_str(), "rb"), std::fclose);
  std::array<char, 65536> block;
  while (file && std::feof(file.get()) == 0 && std::ferror(file.get()) == 0)
    use({block.data(), std::fread(block.data(), 1, block.size(), file.get())});
  if (!file || std::ferror(file.get()) != 0)
    throw InputError("cannot read {}: {}", path, std::strerror(errno));
}

}  // namespace

std::string read_text(const std::string& path) {
  std::string text;
  for_each_block(path, [&](std::string_view block) { append_within_limit(text, block, path); });
  return text;
}

void for_each_line(const std::string& path, const std::function<void(std::string_view)>& use) {
  std::string line;
  for_each_block(path, [&](std::string_view block) {
    while (!block.empty()) {
      const auto length = std::min(block.find('\n'), block.size() - 1) + 1;
      append_within_limit(line, block.substr(0, length), path);
      block.remove_prefix(length);
      if (!line.ends_with('\n')) continue;
      use(line);
      line.clear();
    }
  });
  if (!line.empty()) use(line);
}

void append_within_limit(std::string& text, std::string_view more, const std::string& path) {
  if (std::ssize(text) + std::ssize(more) > kMaxHeaderBytes)
    throw InputError("cannot read {}: the limit is 100 MB", path);
  text += more;
}

}  // namespace shardiff
