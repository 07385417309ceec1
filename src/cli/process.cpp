#include "process.hpp"

#include <fcntl.h>
#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cmath>
#include <csignal>

#include "shardiff/backend/cpu/openblas.hpp"
#include "shardiff/io/output_file.hpp"
#include "shardiff/numeric/memory.hpp"

namespace shardiff {
namespace {

void say(std::string_view message) {
  std::ignore = write(STDERR_FILENO, message.data(), message.size());
}

void on_signal(int number) {
  const int interrupted_errno = errno;
  settle_drafts();
  if (number == SIGBUS || number == SIGXCPU) {
    say(number == SIGBUS
            ? "shardiff: a file shrank or became unreadable while it was being read\n"
            : "shardiff: out of processor time: use smaller sizes, or raise ulimit -t\n");
    _exit(2);
  }
  // SIGTERM is also how one failed rank ends the others, and that one has said why.
  if (number != SIGTERM) say("\nshardiff: interrupted\n");
  std::signal(number, SIG_DFL);
  std::raise(number);
  errno = interrupted_errno;
}

std::atomic<bool> finished = false;

// Newer OpenBLAS exits with 1 when it gets no memory, and that status means a fault was found.
void on_library_exit() {
  if (finished) return;
  settle_drafts();
  const bool capped = std::isfinite(address_space_left());
  say(capped ? "shardiff: out of memory: raise ulimit -v or -d, or lower OPENBLAS_NUM_THREADS\n"
             : "shardiff: a library ended the process\n");
  _exit(capped ? 2 : 3);
}

// Its threads start, and can fail, before main does.
void watch_for_library_exit() { std::atexit(on_library_exit); }
[[gnu::used,
  gnu::section(".preinit_array")]] void (*const kBeforeLibraries)() = watch_for_library_exit;

}  // namespace

void prepare_process() {
  // Again, so that it comes before the exit handlers that wait for threads.
  watch_for_library_exit();
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGBUS, SIGXCPU}) {
    // nohup, and a shell's background jobs, ask for some of these to be ignored.
    if (std::signal(number, on_signal) == SIG_IGN) std::signal(number, SIG_IGN);
  }
  // These become failed writes, which have messages.
  for (const int number : {SIGPIPE, SIGXFSZ}) std::signal(number, SIG_IGN);
  // A report would otherwise take a closed stream's number, and messages would go into it.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDONLY);
  }
  // Tiles are allocated and freed all the time. Handing them back to the kernel would double the
  // work.
  mallopt(M_MMAP_THRESHOLD, 16 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  replace_fallback_blas_core();
}

int finish_process(int status) {
  finished = true;
  // OpenBLAS's exit handler waits for its threads, and under a cap they may never get their memory.
  if (std::isfinite(address_space_left())) _exit(status);
  return status;
}

}  // namespace shardiff
