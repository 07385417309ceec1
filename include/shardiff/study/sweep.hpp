#pragma once

#include <functional>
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

// The reports of `count` cases, in order. A folder keeps them as a sweep's does, and only those
// that it lacks are run. `description` must be equal for the same cases, and have their "flags".
[[nodiscard]] std::vector<Report> run_resumably(const Json& description, Index count,
                                                const std::function<Report(Index)>& run,
                                                const std::string& folder);

// How many cases the sweep in a folder has in all. Nothing if the path is no sweep's folder.
[[nodiscard]] std::optional<Index> planned_cases(const std::string& folder);

}  // namespace shardiff
