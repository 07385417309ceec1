#include "command.hpp"
#include "embedded.hpp"
#include "shardiff/io/output_file.hpp"

namespace shardiff {
namespace {

int print_capture_script(const Arguments& /*arguments*/) {
  write_file("-", shardiff_capture_script);
  return 0;
}

}  // namespace

Command capture_script_command() {
  return {.name = "capture-script",
          .summary = "Print the Python package as one file, for a Python that lacks it",
          .examples = "  shardiff capture-script > shardiff_capture.py",
          .run = print_capture_script};
}

}  // namespace shardiff
