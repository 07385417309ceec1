#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardiff/config/json.hpp"
#include "shardiff/numeric/dtype.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {

// Counts verdicts by axis as reports pass by, in memory that does not grow with their number.
class SweepSummary {
 public:
  void add(const Report& report);
  [[nodiscard]] Report report() const;

 private:
  using VerdictCounts = std::map<Outcome, Index>;
  struct Axis {
    std::string key;
    std::vector<std::pair<Json, VerdictCounts>> values;
    bool too_many = false;
  };
  void count_on_axes(const Json& point, Outcome verdict);

  Index cases_ = 0;
  int status_ = 0;  // of the worst case
  VerdictCounts counts_;
  std::vector<Axis> axes_;
  std::map<std::pair<std::string, std::string>, Entries<Entries<Outcome>>>
      grids_;  // for each pair of short axes
  std::vector<ListedCase> listed_;
  std::vector<ListedCase> troubled_;
  Environment environment_;
};

}  // namespace shardiff
