#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardiff/backend/backend.hpp"
#include "shardiff/backend/cuda/algo_config.hpp"

// cuBLASLt's log. Reading it needs no CUDA.
namespace shardiff {

// One matmul from a log, in this program's row-major terms: cuBLAS's n is m here, and its m is n.
struct LoggedGemm {
  std::optional<Pass> pass;  // from the transposes, if they are those of a linear layer
  Index m = 0;
  Index n = 0;
  Index k = 0;
  Index batch = 1;
  std::string input_type;  // a dtype's name, or cuBLAS's if there is none
  std::string output_type;
  std::string compute_type;
  bool bias = false;
  AlgoConfig algo;
  Index calls = 1;

  [[nodiscard]] std::string problem() const;
};

// The message of a Trace line, as the logger callback also delivers it.
[[nodiscard]] std::optional<LoggedGemm> parse_trace_message(std::string_view function,
                                                            std::string_view message);

struct CublasLog {
  std::vector<LoggedGemm> gemms;  // distinct, in order of first use
  Index damaged_lines = 0;
};
[[nodiscard]] CublasLog read_cublas_log(const std::string& path);

}  // namespace shardiff
