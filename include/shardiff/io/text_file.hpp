#pragma once

#include <functional>
#include <string>
#include <string_view>

namespace shardiff {

// Reads a config, report or log. Pipes work too.
[[nodiscard]] std::string read_text(const std::string& path);

// For files of any length, whose lines are within the limit. Each keeps its newline, if it has one.
void for_each_line(const std::string& path, const std::function<void(std::string_view)>& use);
void append_within_limit(std::string& text, std::string_view more, const std::string& path);

}  // namespace shardiff
