#pragma once

#include "shardiff/report/report.hpp"

namespace shardiff {

struct AlgosRequest {
  bool exhaustive = false;
  std::optional<double> budget{};  // seconds for each GEMM
};
[[nodiscard]] Report algos_report(const Json& settings, const AlgosRequest& request);

// One or two cuBLASLt logs. With --backend sim:GPU, each GEMM also gets its schedule there.
[[nodiscard]] Report log_report(const Strings& paths, const Json& settings);

}  // namespace shardiff
