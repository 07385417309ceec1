#include "gemm.hpp"

#include <algorithm>
#include <bit>
#include <csignal>

#include "shardiff/backend/cpu/cpu_backend.hpp"
#include "shardiff/backend/sim/sim_backend.hpp"
#include "shardiff/numeric/hash.hpp"

namespace stand_in {
namespace {

using shardiff::DType;
using shardiff::Tensor;

DType dtype_of(cudaDataType type) {
  return std::map<cudaDataType, DType>{{CUDA_R_32F, DType::fp32},
                                       {CUDA_R_16F, DType::fp16},
                                       {CUDA_R_16BF, DType::bf16},
                                       {CUDA_R_8F_E4M3, DType::e4m3},
                                       {CUDA_R_8F_E5M2, DType::e5m2}}
      .at(type);
}

// A column-major matrix, which is its transpose as a row-major tensor.
std::optional<Tensor> device_matrix(const void* device, const Matrix& matrix) {
  const Index count = matrix.ld * matrix.cols;
  const std::byte* memory = host_memory(device, count * bytes_of(dtype_of(matrix.type)));
  if (memory == nullptr || matrix.ld < matrix.rows ||
      reinterpret_cast<std::uintptr_t>(device) % 256 != 0)
    return std::nullopt;
  const Tensor storage(dtype_of(matrix.type), {count},
                       std::shared_ptr<const std::byte>(memory, [](const std::byte*) {}));
  return strided(storage, {matrix.cols, matrix.rows}, {matrix.ld, 1}, 0);
}

Ending ending_of(const Algo& algo) {
  if (algo[0] == 21 && fault("crashes")) std::raise(SIGKILL);
  if (fault("all-illegal") || (algo[0] == 21 && fault("illegal-address")))
    return Ending::illegal_address;
  return algo[0] == 21 && fault("hangs") ? Ending::never : Ending::normal;
}

// As reported of the real id 66: the terms after the last whole block of 64 can be lost.
Index terms_added(const Algo& algo, Index k) {
  const Index splits = std::max<Index>(algo[2], 1);
  if (algo[0] == 66 && fault("drops-tail") && splits > k % 64 && k >= 64 && k / 64 % splits == 0)
    return k - (k % 64);
  return algo[0] == 21 && fault("drops-terms") ? k - 1 : k;
}

// The simulator would take minutes over the largest of gpu-check's GEMMs.
Tensor product_of(const shardiff::Gemm& gemm) {
  const bool large = gemm.m() * gemm.n() * gemm.k() > Index{1} << 28;
  return (large ? shardiff::make_cpu_backend() : shardiff::make_sim_backend("h100"))
      ->gemm(gemm)
      .values;
}

}  // namespace

// Small results are split along k, which is how a shard comes to differ from the whole.
Algo usual_choice(const Matrix& d, Index k, std::uint64_t scheme_mask, std::size_t workspace,
                  int sm_count) {
  // Splitting only pays where there are multiprocessors to fill.
  const bool split = d.rows * d.cols <= 512 && !fault("unknown-default") && k >= 128 &&
                     (scheme_mask & 2U) != 0 && workspace > 0 && (sm_count == 0 || sm_count > 8);
  return {fault("unknown-default") ? 41U : 66U, CUBLASLT_MATMUL_TILE_64x64, split ? 2U : 1U,
          split ? 2U : 0U, 0, 0, CUBLASLT_MATMUL_STAGES_64xAUTO, 0, 0, 0,
          // Only under a preference that `run` does not use, so that a pin has to carry the mode
          // itself.
          fault("scheduling") && workspace == 0 ? 1U : 0U};
}

bool runs(const Algo& algo) {
  const bool split = algo[2] > 1;
  const std::uint32_t most_slices = fault("many-slices") || fault("drops-tail") ? 32 : 4;
  const bool scheme_fits = split ? std::has_single_bit(algo[3]) && algo[3] <= 4 && algo[0] != 41 &&
                                       algo[2] <= most_slices
                                 : algo[3] == 0;
  return scheme_fits && algo[1] == CUBLASLT_MATMUL_TILE_64x64 &&
         algo[6] ==
             (algo[0] == 21 ? CUBLASLT_MATMUL_STAGES_32x3 : CUBLASLT_MATMUL_STAGES_64xAUTO) &&
         algo[8] <= 2;
}

// As a row-major product that is op(B)' op(A)'.
cublasStatus_t multiply(const Operation& operation, const Algo& algo, const void* a,
                        const Matrix& a_form, const void* b, const Matrix& b_form,
                        const void* alpha, const void* beta, void* d, const Matrix& d_form) {
  Attributes set = operation.set;
  const bool half = operation.compute == CUBLAS_COMPUTE_16F;
  const auto scalar = [&](const void* value) {
    return half ? shardiff::Fp16::decode(*static_cast<const std::uint16_t*>(value))
                : *static_cast<const float*>(value);
  };
  const auto left = device_matrix(b, b_form);
  const auto right = device_matrix(a, a_form);
  const auto before = device_matrix(d, d_form);
  if (!left || !right || !before || !has_context() || scalar(alpha) != 1 ||
      (operation.scale == CUDA_R_16F) != half)
    return CUBLAS_STATUS_INVALID_VALUE;
  using enum shardiff::Pass;
  const bool a_transposed = set[CUBLASLT_MATMUL_DESC_TRANSA] == CUBLAS_OP_T;
  const bool b_transposed = set[CUBLASLT_MATMUL_DESC_TRANSB] == CUBLAS_OP_T;
  shardiff::Gemm gemm{b_transposed ? grad_weight : grad_input, *left, *right, before->dtype()};
  if (a_transposed) gemm.pass = forward;
  if ((a_transposed && b_transposed) || gemm.k() != right->extent(gemm.b_k_dim()) ||
      before->shape() != shardiff::Shape{gemm.m(), gemm.n()})
    return CUBLAS_STATUS_INVALID_VALUE;
  if (is_fp8(left->dtype()) && gemm.pass != forward) return CUBLAS_STATUS_NOT_SUPPORTED;
  if (fault("gemm") || (algo[0] == 21 && fault("fails")))
    return failure(CUBLAS_STATUS_EXECUTION_FAILED, "the kernel could not be launched");
  if (!queue_gemm(shardiff::hash_bytes(algo.data(), sizeof(algo)) ^ std::bit_cast<std::uint64_t>(d),
                  ending_of(algo)))
    return CUBLAS_STATUS_SUCCESS;

  gemm = gemm.along_k({0, terms_added(algo, gemm.k())});
  if (scalar(beta) == 1) gemm.addend = before;
  if (set[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS) {
    const auto bias = device_matrix(std::bit_cast<void*>(set[CUBLASLT_MATMUL_DESC_BIAS_POINTER]),
                                    {d_form.type, d_form.rows, 1, d_form.rows});
    if (!bias) return CUBLAS_STATUS_INVALID_VALUE;
    gemm.bias = bias->flattened();
  }
  gemm.options.tf32 = operation.compute == CUBLAS_COMPUTE_32F_FAST_TF32;
  using enum shardiff::SplitScheme;
  gemm.options.schedule = {
      .split_k = std::max<Index>(algo[2], 1),
      .grain = algo[0] == 21 && gemm.k() % 64 != 0 ? 8 : 64,
      .remainder = algo[0] == 21 ? shardiff::Remainder::first : shardiff::Remainder::last,
      .k_block = 32,
      .scheme =
          std::array{compute_type, in_place, compute_type, compute_type, output_type}.at(algo[3]),
      .accumulate = half ? DType::fp16 : DType::fp32,
      .promote_every = algo[0] == 41 || algo[kSchedulingMode] != 0 ? 48 : 0};
  const Tensor result = product_of(gemm);
  std::byte* out = host_memory(d, result.byte_count());
  result.copy(0, result.size() - (algo[0] == 21 && fault("unwritten") ? 1 : 0), out);
  if (algo[0] == 21 && fault("overrun")) out[result.byte_count()] = std::byte{1};
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace stand_in
