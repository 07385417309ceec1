#pragma once

#include <functional>
#include <optional>
#include <string_view>

#include "shardiff/numeric/text.hpp"
#include "shardiff/trace/step_judgement.hpp"

// Records a command and its reference. python/shardiff/launch/verify_job.py is the other end.
namespace shardiff {

struct VerifyPlan {
  Strings command;
  std::optional<std::string> reference;  // for a shell
  std::string folder;
  Strings flags;  // of record, for both runs
  Index skip = 0;
  std::optional<Index> reference_skip;
  bool splits_batch_norm = false;
  bool allows_eager = false;
  double patience = 0;                     // seconds in which a run must show some progress
  std::function<StepJudgement()> judge{};  // the captures that are there by now
  std::string_view package;
  std::string_view sitecustomize;

  [[nodiscard]] std::string folder_of(std::string_view run) const;
};

inline constexpr std::string_view kReferenceRun = "reference";
inline constexpr std::string_view kCandidateRun = "candidate";

// Throws if the command gives no whole capture. Returns why there is no reference, if so.
[[nodiscard]] std::optional<Missing> record_both(const VerifyPlan& plan);

}  // namespace shardiff
