#pragma once

#include <optional>
#include <vector>

#include "shardiff/backend/cuda/algo_config.hpp"
#include "shardiff/backend/cuda/device.hpp"

namespace shardiff {

// The handles and workspaces of one GPU, sized as PyTorch sizes them.
struct CublasContext {
  static CublasContext& open(Index ordinal, const LibraryPaths& paths);

  Device& device;
  const CublasLt& lt;
  const Cublas& classic;
  cublasLtHandle_t lt_handle = nullptr;
  cublasHandle_t classic_handle = nullptr;
  DeviceMemory classic_workspace{};
  Index torch_lt_workspace = 0;
  DeviceMemory search_workspace{};  // for any algorithm; PyTorch's route uses the start of it
};

// A GEMM in cuBLAS's column-major terms. It computes the transpose, so its A is the Gemm's b.
struct MatmulShape {
  explicit MatmulShape(const Gemm& gemm);
  cublasOperation_t a_op;
  cublasOperation_t b_op;
  Index m, n, k, lda, ldb;
  cudaDataType_t in;
  cudaDataType_t out;
  cudaDataType_t scale = CUDA_R_32F;
  cublasComputeType_t compute;
  std::int32_t sm_count;
};

// cuBLASLt's descriptors for one GEMM. They need no GPU.
struct MatmulDescriptors {
  MatmulDescriptors(const CublasLt& lt, const MatmulShape& shape, const void* bias);
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> a, b, d;
};

[[nodiscard]] std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> make_preference(
    const CublasLt& lt, std::uint64_t workspace, std::uint32_t scheme_mask);

// An algorithm's settable fields, as the numbers that cuBLASLt uses.
struct AlgoFields {
  std::int32_t id = 0;
  std::uint32_t tile = 0;
  std::uint32_t stages = 0;
  std::int32_t split_k = 1;
  std::uint32_t scheme = 0;
  std::uint32_t swizzle = 0;
  std::uint32_t custom = 0;
  std::uint16_t inner = 0;
  std::uint16_t cluster = 0;
  std::uint16_t scheduling = 0;
};
[[nodiscard]] AlgoFields read_fields(const CublasLt& lt, const cublasLtMatmulAlgo_t& algo);
[[nodiscard]] bool write_fields(const CublasLt& lt, const AlgoFields& fields,
                                cublasLtMatmulAlgo_t& algo);
[[nodiscard]] AlgoConfig config_of(const AlgoFields& fields);
[[nodiscard]] AlgoFields fields_of(const AlgoConfig& config);

// One GEMM with its operands on the GPU, and its output between two guard bands.
class Matmul {
 public:
  Matmul(CublasContext& cublas, const Gemm& gemm);

  CublasContext& context;
  const Gemm problem;
  const MatmulShape shape;

  [[nodiscard]] std::vector<cublasLtMatmulAlgo_t> heuristic(Index workspace,
                                                            std::uint32_t scheme_mask,
                                                            int count) const;
  [[nodiscard]] std::optional<cublasLtMatmulAlgo_t> initialised(std::int32_t id) const;
  [[nodiscard]] bool supports(const cublasLtMatmulAlgo_t& algo) const;
  // What PyTorch's cuBLASLt route would run. Nothing if it would take the classic call.
  [[nodiscard]] std::optional<cublasLtMatmulAlgo_t> torch_choice() const;
  [[nodiscard]] cublasLtMatmulAlgo_t rebuild(const AlgoConfig& config) const;

  // Fills the output and its guards with one byte, and then with any values that are added to.
  void prepare(unsigned char poison, bool classic) const;
  [[nodiscard]] cublasStatus_t run(const cublasLtMatmulAlgo_t& algo, Index workspace) const;
  [[nodiscard]] cublasStatus_t run_classic() const;
  // Runs the classic call, and learns its algorithm from cuBLASLt's logger.
  [[nodiscard]] std::pair<cublasStatus_t, AlgoConfig> run_classic_and_identify() const;

  [[nodiscard]] Tensor result() const;
  [[nodiscard]] std::uint64_t fingerprint() const;
  [[nodiscard]] bool guards_hold(unsigned char poison) const;

 private:
  [[nodiscard]] Index output_bytes() const { return shape.m * shape.n * bytes_of(problem.out); }

  DeviceMemory a_;
  DeviceMemory b_;
  DeviceMemory bias_;
  DeviceMemory output_;
  MatmulDescriptors descriptors_;
};

[[nodiscard]] Candidates search_algorithms(const Matmul& matmul, bool exhaustive);
[[nodiscard]] std::unique_ptr<GemmBench> make_cuda_bench(CublasContext& context, const Gemm& gemm);

}  // namespace shardiff
