#pragma once

#include <optional>
#include <string>

#include "shardiff/backend/backend.hpp"

// cuBLASLt algorithms as text. None of this needs CUDA.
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
  Index scheduling = 0;
};

// Such as "id=66,tile=64x64,stages=64xAUTO,split-k=3,scheme=compute-type".
[[nodiscard]] std::string algo_text(const AlgoConfig& config);
[[nodiscard]] AlgoConfig parse_algo(const std::string& text);
[[nodiscard]] bool is_cublas_algorithm(const std::string& text);
[[nodiscard]] Algorithm described_algorithm(const AlgoConfig& config, DType out);

// The order of additions, for the algorithms whose order has been measured on that GPU.
[[nodiscard]] std::optional<Schedule> known_schedule(const std::string& algo,
                                                     const std::string& gpu, DType input, Index k);

}  // namespace shardiff
