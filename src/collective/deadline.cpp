#include "shardiff/collective/deadline.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <mutex>

#include "shardiff/io/output_file.hpp"

namespace shardiff {

Deadline::Deadline(double seconds, std::string waiting_for)
    : watcher_([seconds, waiting_for = std::move(waiting_for)](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any().wait_for(lock, stop, std::chrono::duration<double>(seconds),
                                               [] { return false; });
        if (stop.stop_requested()) return;
        std::fputs(fmt::format("shardiff: waited {} s for {}: a rank has died or hangs. If it is "
                               "only slow, raise --timeout\n",
                               seconds, waiting_for)
                       .c_str(),
                   stderr);
        settle_drafts();
        _exit(3);
      }) {}

}  // namespace shardiff
