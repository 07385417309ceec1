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
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
    return std::numeric_limits<double>::infinity();
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  return std::max(0.0, static_cast<double>(limit.rlim_cur) - (pages * getpagesize()));
}

void require_memory(double bytes, std::string_view what) {
  constexpr double kAlwaysThere = 64e6;  // spares a sweep of small cases from reading /proc
  if (bytes < kAlwaysThere) return;
  if (const double available = available_memory(); bytes > available) {
    throw InputError("{} needs about {} of memory and {} is available: use smaller sizes", what,
                     byte_size(bytes), byte_size(available));
  }
}

}  // namespace shardiff
