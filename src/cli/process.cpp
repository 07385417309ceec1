// How the process starts, and how it ends when it is stopped.
#include "shardiff/cli/process.hpp"

#include <malloc.h>
#include <unistd.h>

#include <csignal>

#include "shardiff/io/output_file.hpp"

namespace shardiff {
namespace {

void on_signal(int number) {
  discard_drafts();
  const std::string_view message =
      number == SIGBUS ? "shardiff: a file shrank or became unreadable while it was being read\n"
                       : "\nshardiff: interrupted\n";
  if (number != SIGTERM) std::ignore = write(STDERR_FILENO, message.data(), message.size());
  if (number == SIGBUS) _exit(2);
  std::signal(number, SIG_DFL);
  std::raise(number);
}

}  // namespace

void prepare_process() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGBUS}) {
    // nohup, and a shell's background jobs, ask for some of these to be ignored.
    if (std::signal(number, on_signal) == SIG_IGN) std::signal(number, SIG_IGN);
  }
  // These become failed writes, which have messages.
  for (const int number : {SIGPIPE, SIGXFSZ}) std::signal(number, SIG_IGN);
  // Tiles are allocated and freed all the time. Handing them back to the kernel would double the
  // work.
  mallopt(M_MMAP_THRESHOLD, 16 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
}

}  // namespace shardiff
