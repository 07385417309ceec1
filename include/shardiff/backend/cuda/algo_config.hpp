#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shardiff/backend/backend.hpp"

// cuBLASLt algorithms and logs as text. None of this needs CUDA.
namespace shardiff {

// Shapes are spelt as in cuBLASLt's own names: 128x128, 64xAUTO. Empty means undefined.
struct AlgoConfig {
  bool classic = false;  // reached through cublasGemmEx or cublasSgemm
  std::optional<Index> id;
  std::string tile;
  std::string stages;
  Index split_k = 1;
  std::optional<SplitScheme> scheme;
  Index swizzle = 0;
  Index custom = 0;
  std::string inner;
  std::string cluster;
};

// Such as "id=66,tile=64x64,stages=64xAUTO,split-k=3,scheme=compute-type".
[[nodiscard]] std::string algo_text(const AlgoConfig& config);
[[nodiscard]] AlgoConfig parse_algo(const std::string& text);
[[nodiscard]] bool is_cublas_algorithm(const std::string& text);
[[nodiscard]] Algorithm described_algorithm(const AlgoConfig& config, DType out);

// The order of additions, for the algorithms whose order has been measured on that GPU.
[[nodiscard]] std::optional<Schedule> known_schedule(const std::string& algo,
                                                     const std::string& gpu, DType input, Index k);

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
