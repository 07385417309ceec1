#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/numeric/text.hpp"

namespace shardiff {

using Variables = std::map<std::string, std::string>;
[[nodiscard]] Variables own_environment();

struct Invocation {
  Strings words;
  Variables environment = own_environment();
  std::string folder = ".";
};

// A command, and every process that it starts. Launchers give their ranks sessions of their own, so
// this process adopts what is orphaned, and finds the rest through /proc.
class ProcessTree {
 public:
  // It gets no input and none of the terminal's signals. Both its outputs are added to `log`.
  ProcessTree(const Invocation& invocation, const std::string& log);
  // Kills them all, so that none runs a handler or its next line.
  ~ProcessTree();
  ProcessTree(const ProcessTree&) = delete;
  ProcessTree& operator=(const ProcessTree&) = delete;

  // The command's own, once it has ended. A signal gives 128 and its number, as in a shell.
  [[nodiscard]] std::optional<int> status();

 private:
  std::vector<pid_t> earlier_;  // not the command's, such as the tee of `> >(tee log)`
  pid_t child_ = 0;
  std::optional<int> status_;
};

// While one exists, SIGINT, SIGTERM and SIGHUP are only noted. Its end then delivers the signal.
class DeferredSignals {
 public:
  DeferredSignals();
  ~DeferredSignals();
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;

  [[nodiscard]] static bool has_arrived();

 private:
  std::map<int, void (*)(int)> handlers_;
};

}  // namespace shardiff
