#pragma once

#include <string>

#include "shardiff/backend/backend.hpp"
#include "shardiff/config/json.hpp"

// A report is JSON, as docs/report.schema.json defines it. Renderers read nothing else.
namespace shardiff {

inline constexpr int kSchemaVersion = 1;

[[nodiscard]] std::string shardiff_version();

// The fields that every report starts with. Paths in `config` are made safe to publish.
[[nodiscard]] Json new_report(std::string_view command, Json config,
                              const Environment& environment);
void set_arguments(Json& report, const Strings& arguments);

void add_notes(Json& report, const Strings& notes);

}  // namespace shardiff
