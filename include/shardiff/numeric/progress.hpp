#pragma once

#include <string_view>

#include "shardiff/numeric/dtype.hpp"

namespace shardiff {

// Shows how far long work has come, on standard error. Nothing is shown for the first two
// seconds, and only the outermost Progress speaks. A log gets a line every ten seconds.
class Progress {
 public:
  Progress();
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void update(std::string_view doing, Index done, Index total) const;

 private:
  bool outermost_;
};

void silence_progress();

}  // namespace shardiff
