#include "shardiff/io/exit.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstdio>

#include "shardiff/io/output_file.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {

void exit_with_error(int status, std::string_view message) {
  std::fputs(fmt::format("shardiff: {}\n", printable(message)).c_str(), stderr);
  settle_drafts();
  _exit(status);
}

}  // namespace shardiff
