#pragma once

#include <sys/types.h>

#include <string>

#include "channel.hpp"

namespace shardiff {

// This program, started again as a worker. It is killed when this object ends.
class WorkerProcess {
 public:
  WorkerProcess();
  ~WorkerProcess();
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;

  [[nodiscard]] Channel channel() const { return Channel(socket_); }
  // Kills it if it still runs, and says how it ended, such as "Segmentation fault".
  std::string end();

 private:
  int socket_ = -1;
  pid_t child_ = 0;
};

}  // namespace shardiff
