#include "process_tree.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

volatile std::sig_atomic_t arrived_signal = 0;

std::vector<char*> pointers_to(Strings& strings) {
  std::vector<char*> pointers;
  for (std::string& each : strings) pointers.push_back(each.data());
  pointers.push_back(nullptr);
  return pointers;
}

// Without those in `spared`, and all below them. Parents come before their children.
std::vector<pid_t> descendants(const std::vector<pid_t>& spared) {
  std::multimap<pid_t, pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    std::string line;
    std::getline(std::ifstream(entry.path() / "stat"), line, '\0');
    // "PID (NAME) STATE PARENT ...", where the name may hold anything.
    pid_t own = 0;
    pid_t parent = 0;
    char state = 0;
    std::istringstream(line) >> own;
    std::istringstream(line.substr(line.rfind(')') + 1)) >> state >> parent;
    if (own > 0 && parent > 0 && std::ranges::count(spared, own) == 0)
      children.emplace(parent, own);
  }
  std::vector<pid_t> found{getpid()};
  for (std::size_t next = 0; next < found.size(); ++next) {
    for (auto [child, end] = children.equal_range(found[next]); child != end; ++child)
      found.push_back(child->second);
    children.erase(found[next]);
  }
  return {found.begin() + 1, found.end()};
}

}  // namespace

Variables own_environment() {
  Variables variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (const char* equals = std::strchr(*entry, '='))
      variables.emplace(std::string(*entry, equals - *entry), equals + 1);
  }
  return variables;
}

ProcessTree::ProcessTree(const Invocation& invocation, const std::string& log)
    : earlier_(descendants({})) {
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  Strings words = invocation.words;
  Strings variables;
  for (const auto& [name, value] : invocation.environment)
    variables.push_back(fmt::format("{}={}", name, value));
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, log.c_str(), O_WRONLY | O_APPEND, 0);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t all;
  sigfillset(&all);
  posix_spawnattr_setsigdefault(&attributes, &all);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGDEF);
  // The oldest glibc that the wheel runs on has no action that changes the folder.
  const auto own_folder = std::filesystem::current_path();
  std::filesystem::current_path(invocation.folder);
  const int error = posix_spawnp(&child_, words.front().c_str(), &actions, &attributes,
                                 pointers_to(words).data(), pointers_to(variables).data());
  std::filesystem::current_path(own_folder);
  posix_spawn_file_actions_destroy(&actions);
  posix_spawnattr_destroy(&attributes);
  if (error != 0)
    throw InputError("cannot start {}: {}.{}", words.front(), std::strerror(error),
                     words.front().ends_with(".py") ? " Put python or torchrun before it" : "");
}

ProcessTree::~ProcessTree() {
  // One that is stuck in a driver may never go.
  constexpr int kMostRounds = 1000;
  constexpr useconds_t kPause = 10'000;
  for (int round = 0; round < kMostRounds; ++round) {
    const auto all = descendants(earlier_);
    if (all.empty()) return;
    for (const int number : {SIGSTOP, SIGKILL}) {
      for (const pid_t each : all) kill(each, number);
    }
    usleep(kPause);
    while (waitpid(-1, nullptr, WNOHANG) > 0) {
    }
  }
}

std::optional<int> ProcessTree::status() {
  constexpr int kBySignal = 128;
  if (int code = 0; !status_ && waitpid(child_, &code, WNOHANG) == child_)
    status_ = WIFSIGNALED(code) ? kBySignal + WTERMSIG(code) : WEXITSTATUS(code);
  return status_;
}

DeferredSignals::DeferredSignals() {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    handlers_[number] = std::signal(number, [](int arrived) { arrived_signal = arrived; });
    if (handlers_[number] == SIG_IGN) std::signal(number, SIG_IGN);
  }
}

DeferredSignals::~DeferredSignals() {
  for (const auto& [number, handler] : handlers_) std::signal(number, handler);
  if (has_arrived()) std::raise(arrived_signal);
}

bool DeferredSignals::has_arrived() { return arrived_signal != 0; }

}  // namespace shardiff
