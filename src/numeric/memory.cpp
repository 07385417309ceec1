#include "shardiff/numeric/memory.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>
#include <new>
#include <string>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {
namespace {

// The least of free memory, the cgroup's cap and the process's own limit.

double available_memory() {
  double available = std::numeric_limits<double>::infinity();
  std::ifstream meminfo("/proc/meminfo");
  for (std::string word; meminfo >> word;) {
    if (double kib = 0; word == "MemAvailable:" && meminfo >> kib) available = kib * 1024;
  }
  std::ifstream membership("/proc/self/cgroup");
  for (std::string line; std::getline(membership, line);) {
    if (!line.starts_with("0::")) continue;
    // A batch scheduler caps the job's group, which is a parent of the task's.
    for (std::string group = line.substr(3) + '/'; !group.empty();) {
      group.erase(group.rfind('/'));
      if (double cap = 0; std::ifstream("/sys/fs/cgroup" + group + "/memory.max") >> cap) {
        available = std::min(available, cap);
      }
    }
  }
  return std::min(available, address_space_left());
}

}  // namespace

double address_space_left() {
  double left = std::numeric_limits<double>::infinity();
  // With each limit, the field of /proc/self/statm that counts the pages under it.
  for (const auto& [resource, field] : {std::pair{RLIMIT_AS, 0}, {RLIMIT_DATA, 5}}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
    std::ifstream usage("/proc/self/statm");
    double pages = 0;
    for (int i = 0; i <= field; ++i) usage >> pages;
    left = std::min(left, static_cast<double>(limit.rlim_cur) - (pages * getpagesize()));
  }
  return std::max(0.0, left);
}

void require_memory(double bytes, std::string_view what) {
  constexpr double kAlwaysThere = 64e6;  // spares a sweep of small cases from reading /proc
  if (bytes < kAlwaysThere) return;
  if (const double available = available_memory(); bytes > available) {
    throw MemoryError("{} needs about {} of memory and {} is available: use smaller sizes", what,
                      byte_size(bytes), byte_size(available));
  }
}

}  // namespace shardiff
