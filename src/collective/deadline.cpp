#include "deadline.hpp"

#include <fmt/format.h>

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "shardiff/io/exit.hpp"

namespace shardiff {

Deadline::Deadline(double seconds, std::string waiting_for)
    : watcher_([seconds, waiting_for = std::move(waiting_for)](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds),
                                               [] { return false; });
        if (stop.stop_requested()) return;
        exit_with_error(
            3,
            fmt::format(
                "waited {} s for {}: a rank has died or hangs. If it is only slow, raise --timeout",
                seconds, waiting_for));
      }) {}

}  // namespace shardiff
