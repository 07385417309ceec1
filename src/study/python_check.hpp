#pragma once

#include <string>

#include "shardiff/report/bodies.hpp"

namespace shardiff {

// Which Python, PyTorch and Triton that command finds, and whether a capture works there.
// `package` is the recorder, as one file.
[[nodiscard]] std::vector<CheckEntry> check_python(const std::string& python,
                                                   std::string_view package);

}  // namespace shardiff
