#include "shardiff/cli/command.hpp"

// shardiff_capture.py, embedded by the build and ended by a zero byte.
extern "C" const char shardiff_capture_script[];

namespace shardiff {

Command capture_script_command() {
  return {
      "capture-script",
      "Print the Python module that captures a PyTorch model's layers",
      "",
      "  shardiff capture-script > shardiff_capture.py",
      0,
      0,
      {},
      {},
      [](const Arguments& /*arguments*/) { return write_file("-", shardiff_capture_script), 0; }};
}

}  // namespace shardiff
