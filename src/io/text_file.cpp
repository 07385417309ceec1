#include "shardiff/io/text_file.hpp"

#include <array>
#include <cerrno>
#include <cstring>

#include "shardiff/io/mapped_file.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {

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

}  // namespace shardiff
