#pragma once

#include <string>

namespace shardiff {

// Reads a config, report or log. Pipes work too.
[[nodiscard]] std::string read_text(const std::string& path);

}  // namespace shardiff
