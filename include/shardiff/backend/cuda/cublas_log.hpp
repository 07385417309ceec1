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
  std::optional<Pass> pass;  // only where the log shows it
  Index m = 0;
  Index n = 0;
  Index k = 0;
  Index batch = 1;
  std::string transposes;  // of cuBLAS's A and B, such as TN
  std::string input_type;  // a dtype's name, or cuBLAS's if there is none
  std::string output_type;
  std::string compute_type;
  bool bias = false;
  // Every other field that can change bits and is not at its default, known here or not. Each is
  // KEY=VALUE, or only KEY for a pointer.
  Strings settings;
  AlgoConfig algo;
  Strings unknown_algo_fields;
  Index sm_count = 0;  // the multiprocessors that the algorithm was to use; 0 for all
  Index calls = 1;

  // What two logs are paired by: the sizes and the transposes.
  [[nodiscard]] std::string shape() const;
  // The types and settings, such as "e4m3 -> bf16 fastAccumulationFlag=1".
  [[nodiscard]] std::string arithmetic() const;
  [[nodiscard]] std::string problem() const;
  [[nodiscard]] std::string algorithm() const;
};

// From any message that spells out the descriptors. It leaves the algorithm empty.
[[nodiscard]] std::optional<LoggedGemm> parse_descriptors(std::string_view message);

// The message of a Trace line, as the logger callback also delivers it.
[[nodiscard]] std::optional<LoggedGemm> parse_trace_message(std::string_view function,
                                                            std::string_view message);
[[nodiscard]] bool is_matmul(std::string_view function);

struct CublasLog {
  std::vector<LoggedGemm> gemms;  // distinct, in order of first use
  Index damaged_lines = 0;
};
[[nodiscard]] CublasLog read_cublas_log(const std::string& path);

}  // namespace shardiff
