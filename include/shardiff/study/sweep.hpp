#pragma once

#include <string>

#include "shardiff/report/report.hpp"
#include "shardiff/study/plan.hpp"

namespace shardiff {

// Cases whose number leaves `index` when divided by `count`.
struct SweepPart {
  Index index = 0;
  Index count = 1;
};

// Runs the part's cases that the folder lacks, and returns the summary of the whole folder.
// With devices, a process on each takes a share of them.
[[nodiscard]] Report sweep(const Plan& plan, const std::string& folder, SweepPart part,
                           const std::vector<Index>& devices);

// How many cases the sweep in a folder has in all. Nothing if the path is no sweep's folder.
[[nodiscard]] std::optional<Index> planned_cases(const std::string& folder);

}  // namespace shardiff
