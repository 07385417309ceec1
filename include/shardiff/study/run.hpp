#pragma once

#include <string>

#include "shardiff/judge/judgement.hpp"
#include "shardiff/study/experiment.hpp"

namespace shardiff {

struct RunRequest {
  std::string save;    // a folder for the tensors
  bool brief = false;  // one of many: no difference maps, and no search for remedies unless asked
};

// Every process but that of rank 0 leaves the report to that one.
[[nodiscard]] Report run_case(const Json& settings, const RunRequest& request = {});

// Runs settings that might make the bits equal, and lists those that did.
[[nodiscard]] std::vector<RemedyEntry> find_remedies(const Experiment& experiment,
                                                     const Case& config,
                                                     const Judgement& judgement);

// The report of the smallest case that fails as `report` does.
[[nodiscard]] Report shrink(const Report& report, const Json& given, const RunRequest& request);

}  // namespace shardiff
