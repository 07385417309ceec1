#pragma once

#include "shardiff/io/tensor_file.hpp"
#include "shardiff/report/report.hpp"

// Reports on the user's own files. `config` holds the command's flags, and goes into the report.
namespace shardiff {

// The first file is the unsharded one. With no other, it is judged alone.
[[nodiscard]] Json check_files(const Strings& files, const Json& config);

// The files of a capture, in rank order.
[[nodiscard]] Strings capture_files(const std::string& folder);
// The first "unsharded-files" of them are the unsharded capture, and the rest the sharded one.
[[nodiscard]] Json check_captures(const Strings& files, const Json& config);

[[nodiscard]] Json check_norms(const std::string& expected, const std::string& actual,
                               const Json& config);
[[nodiscard]] Json compare_report(const Strings& files, const Json& config);

// Each NAME=VALUE in a list of the config.
[[nodiscard]] std::vector<std::pair<std::string, std::string>> assignments(const Json& config,
                                                                           const std::string& key);
[[nodiscard]] Layouts layouts_from(const Json& config);

// The first file, and then the rest in numeric order.
[[nodiscard]] Strings in_rank_order(Strings files);

}  // namespace shardiff
