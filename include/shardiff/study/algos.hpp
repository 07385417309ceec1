#pragma once

#include "shardiff/report/report.hpp"

namespace shardiff {

// A GPU has thousands of algorithms, and a layer six to nine GEMMs.
inline constexpr double kSecondsForGemm = 3;

struct AlgosRequest {
  bool exhaustive = false;
  std::optional<double> budget{};  // seconds for each GEMM
};
[[nodiscard]] Report algos_report(const Json& settings, const AlgosRequest& request);

// The distinct GEMMs of an unsharded and a sharded capture. With a folder, it can be resumed.
[[nodiscard]] Report captured_algos_report(const std::array<std::string, 2>& folders,
                                           const Json& flags, const AlgosRequest& request,
                                           const std::string& results_folder);

// One or two cuBLASLt logs. With --backend sim:GPU, each GEMM also gets its schedule there.
[[nodiscard]] Report log_report(const Strings& paths, const Json& settings);

}  // namespace shardiff
