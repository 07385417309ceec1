#pragma once

#include "shardiff/report/report.hpp"

namespace shardiff {

[[nodiscard]] Json algos_report(const Json& settings, bool exhaustive);

// One or two cuBLASLt logs. With --backend sim:GPU, each GEMM also gets its schedule there.
[[nodiscard]] Json log_report(const Strings& logs, const Json& settings);

}  // namespace shardiff
