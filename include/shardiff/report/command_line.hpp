#pragma once

#include <string>

#include "shardiff/numeric/text.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {

// Words joined so that a shell reads each as it is.
[[nodiscard]] std::string shell_command(const Strings& words);
[[nodiscard]] std::string reproducing_command(const Report& report);

}  // namespace shardiff
