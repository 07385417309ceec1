#include "process.hpp"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstring>
#include <thread>
#include <utility>

#include "shardiff/backend/worker/worker.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {

WorkerProcess::WorkerProcess() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw BackendError("cannot make a socket for the GPU's worker: {}", std::strerror(errno));
  std::string name = "shardiff";
  std::string argument = kWorkerArgument;
  std::array<char*, 3> argv{name.data(), argument.data(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  // What a library prints must not land in a report.
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  const int failure =
      posix_spawn(&child_, "/proc/self/exe", &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  socket_ = ends[0];
  if (failure == 0) return;
  close(socket_);
  throw BackendError("cannot start the GPU's worker: {}", std::strerror(failure));
}

WorkerProcess::~WorkerProcess() {
  end();
  close(socket_);
}

std::string WorkerProcess::end() {
  const pid_t child = std::exchange(child_, 0);
  if (child == 0) return "";
  kill(child, SIGKILL);
  // The driver releases the GPU as the process ends. If that hangs too, it is left behind.
  constexpr int kMostMilliseconds = 30'000;
  for (int waited = 0; waited < kMostMilliseconds; ++waited) {
    int status = 0;
    if (waitpid(child, &status, WNOHANG) != 0) {
      return WIFSIGNALED(status) ? strsignal(WTERMSIG(status))
                                 : fmt::format("exit status {}", WEXITSTATUS(status));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return "it cannot be ended";
}

}  // namespace shardiff
