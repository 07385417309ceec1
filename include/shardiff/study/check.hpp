#pragma once

#include "shardiff/config/json.hpp"
#include "shardiff/numeric/text.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/trace/step_judgement.hpp"

// Reports on the user's own files. `config` holds the command's flags, and goes into the report.
namespace shardiff {

// The first file is the unsharded one. With no other, it is judged alone.
[[nodiscard]] Report check_files(const Strings& files, const Json& config);

// The first "unsharded-files" of them are the unsharded capture, and the rest the sharded one.
[[nodiscard]] Report check_captures(const Strings& files, const Json& config);

// Likewise, before it is put into words. There must be two.
[[nodiscard]] StepJudgement judge_capture_files(const Strings& files, const Json& config);

// What one capture proves by itself, or else `why` there is no other.
[[nodiscard]] Report check_without_reference(const Strings& files, const Json& config,
                                             const Missing& why);

[[nodiscard]] Report check_norms(const std::string& expected, const std::string& actual,
                                 const Json& config);

}  // namespace shardiff
