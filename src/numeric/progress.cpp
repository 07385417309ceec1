#include "shardiff/numeric/progress.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>

namespace shardiff {
namespace {

using ProgressClock = std::chrono::steady_clock;

struct ProgressLine {
  int depth = 0;
  bool silent = false;
  bool on_screen = false;
  ProgressClock::time_point next = ProgressClock::now() + std::chrono::seconds(2);
};
ProgressLine progress_line;

}  // namespace

Progress::Progress() : outermost_(progress_line.depth++ == 0) {}

Progress::~Progress() {
  if (--progress_line.depth == 0 && progress_line.on_screen) {
    std::fputs("\r\033[K", stderr);
    progress_line.on_screen = false;
  }
}

void Progress::update(std::string_view doing, Index done, Index total) const {
  if (!outermost_ || progress_line.silent || ProgressClock::now() < progress_line.next) return;
  const bool terminal = isatty(STDERR_FILENO) != 0;
  const auto line = fmt::format("shardiff: {} {}/{}", doing, done, total);
  std::fputs((terminal ? "\r\033[K" + line : line + '\n').c_str(), stderr);
  progress_line.on_screen = terminal;
  progress_line.next = ProgressClock::now() + std::chrono::milliseconds(terminal ? 100 : 10'000);
}

void silence_progress() { progress_line.silent = true; }

}  // namespace shardiff
