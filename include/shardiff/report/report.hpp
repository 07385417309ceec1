#pragma once

#include <string>

#include "shardiff/config/json.hpp"
#include "shardiff/diagnose/algorithm_classes.hpp"
#include "shardiff/diagnose/compare.hpp"
#include "shardiff/diagnose/judgement.hpp"
#include "shardiff/diagnose/logged_norms.hpp"

// A report is JSON, as docs/report.schema.json defines it. Renderers read nothing else.
namespace shardiff {

inline constexpr int kSchemaVersion = 1;

[[nodiscard]] std::string shardiff_version();

// The fields that every report starts with. Paths in `config` are made safe to publish.
[[nodiscard]] Json new_report(std::string_view command, Json config,
                              const Environment& environment);
void set_arguments(Json& report, const Strings& arguments);

// A path without anything that could name its owner: of an absolute one, the last two parts.
[[nodiscard]] std::string public_path(const std::string& path);
// A message with each of its paths treated so.
[[nodiscard]] std::string public_text(const std::string& message);

void add_judgement(Json& report, const Judgement& judgement, bool by_stage);
void add_comparison(Json& report, const Comparison& comparison);
void add_algorithms(Json& report, const AlgorithmStudy& study);
void add_norms(Json& report, const NormsJudgement& judgement);
void add_notes(Json& report, const Strings& notes);
[[nodiscard]] Json gemm_json(const GemmRecord& gemm, std::string_view side);

// By the report's verdict and its --fail-on, unless it records a status of its own.
[[nodiscard]] int exit_status(const Json& report);

// Calls `use` with each report in a JSON file, a JSON Lines file or a sweep's folder.
void for_each_report(const std::string& path, const std::function<void(const Json&)>& use);
[[nodiscard]] Json read_one_report(const std::string& path);
[[nodiscard]] Strings result_files(const std::string& folder);

// Words joined so that a shell reads each as it is.
[[nodiscard]] std::string shell_command(const Strings& words);
[[nodiscard]] std::string reproducing_command(const Json& report);

}  // namespace shardiff
