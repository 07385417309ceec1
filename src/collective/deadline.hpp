#pragma once

#include <string>
#include <thread>

namespace shardiff {

// Ends the process with a message and status 3 if it lives longer than `seconds`. A blocked
// collective cannot be interrupted, and the launcher ends the other ranks when one exits.
class Deadline {
 public:
  Deadline(double seconds, std::string waiting_for);

 private:
  std::jthread watcher_;
};

}  // namespace shardiff
