// The entry points of cuBLAS and cuBLASLt.
#include <cublasLt.h>
#include <cublas_v2.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "gemm.hpp"

namespace stand_in {
namespace {

constexpr std::array<std::size_t, 11> kConfigSizes{4, 4, 4, 4, 4, 4, 4, 2, 2, 0, 2};

cublasLtLoggerCallback_t logger = nullptr;
int log_mask = 0;
int math_mode = 0;
int classic_sm_count = 0;
std::size_t classic_workspace = 0;

cublasStatus_t valid_if(bool valid) {
  return valid ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t set_attribute(Attributes& attributes, int which, const void* value, std::size_t size,
                             const std::map<int, std::size_t>& sizes_of) {
  if (!sizes_of.contains(which) || sizes_of.at(which) != size) return CUBLAS_STATUS_INVALID_VALUE;
  std::memcpy(&(attributes[which] = 0), value, size);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t classic_call(Operation operation, cublasOperation_t a_op, cublasOperation_t b_op,
                            std::array<int, 3> size, const void* alpha, const void* a,
                            cudaDataType in, int lda, const void* b, int ldb, const void* beta,
                            void* c, cudaDataType out, int ldc) {
  const auto [m, n, k] = size;
  const Matrix a_form{in, a_op == CUBLAS_OP_T ? k : m, a_op == CUBLAS_OP_T ? m : k, lda};
  const Matrix b_form{in, b_op == CUBLAS_OP_T ? n : k, b_op == CUBLAS_OP_T ? k : n, ldb};
  const Matrix d_form{out, m, n, ldc};
  operation.set = {{CUBLASLT_MATMUL_DESC_TRANSA, a_op}, {CUBLASLT_MATMUL_DESC_TRANSB, b_op}};
  const Algo algo = usual_choice(d_form, k, 7, classic_workspace, classic_sm_count);
  const auto message = fmt::format(
      "Adesc=[type=R_16BF rows={} cols={} ld={}] Ddesc=[type=R_16BF rows={} cols={} ld={}] "
      "computeDesc=[computeType=COMPUTE_32F{}] "
      "algo=[algoId={} tile=MATMUL_TILE_64x64 stages=MATMUL_STAGES_64xAUTO{}]",
      a_form.rows, a_form.cols, lda, m, n, ldc, a_op == CUBLAS_OP_T ? " transa=OP_T" : "", algo[0],
      algo[2] > 1 ? " reductionScheme=REDUCTION_SCHEME_COMPUTE_TYPE numSplitsK=2" : "");
  if (logger != nullptr && (log_mask & 2) != 0) logger(2, "cublasLtTSTMatmul", message.c_str());
  return multiply(operation, algo, a, a_form, b, b_form, alpha, beta, c, d_form);
}

template <class T>
T& behind(const void* handle) {
  return *static_cast<T*>(const_cast<void*>(handle));
}

template <class Handle, class T>
cublasStatus_t create(Handle* handle, T value) {
  *handle = reinterpret_cast<Handle>(new T(std::move(value)));
  return CUBLAS_STATUS_SUCCESS;
}

}  // namespace

cublasStatus_t failure(cublasStatus_t status, const char* reason) {
  if (logger != nullptr && (log_mask & 1) != 0) logger(1, "cublasLtMatmul", reason);
  return status;
}

}  // namespace stand_in

using namespace stand_in;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
extern "C" {
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  *handle = reinterpret_cast<cublasLtHandle_t>(&log_mask);
  return has_context() && !fault("cublas-start") ? CUBLAS_STATUS_SUCCESS
                                                 : CUBLAS_STATUS_NOT_INITIALIZED;
}
std::size_t cublasLtGetVersion() { return 130000; }
const char* cublasLtGetStatusName(cublasStatus_t) { return "A_STAND_INS_STATUS"; }
cublasStatus_t cublasLtLoggerSetCallback(cublasLtLoggerCallback_t callback) {
  return logger = callback, CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtLoggerSetMask(int mask) {
  return log_mask = mask, valid_if(mask >= 0 && mask < 32);
}
cublasStatus_t cublasLtLoggerOpenFile(const char* path) { return valid_if(path != nullptr); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* made, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  return create(made, Operation{compute, scale, {}});
}
cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t made) {
  return delete &behind<Operation>(made), CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t made,
                                              cublasLtMatmulDescAttributes_t which,
                                              const void* value, std::size_t size) {
  return set_attribute(behind<Operation>(made).set, which, value, size,
                       {{CUBLASLT_MATMUL_DESC_TRANSA, 4},
                        {CUBLASLT_MATMUL_DESC_TRANSB, 4},
                        {CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, 4},
                        {CUBLASLT_MATMUL_DESC_EPILOGUE, 4},
                        {CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8}});
}
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* made, cudaDataType type,
                                          std::uint64_t rows, std::uint64_t cols, std::int64_t ld) {
  return create(made, Matrix{type, static_cast<Index>(rows), static_cast<Index>(cols), ld});
}
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t made) {
  return delete &behind<Matrix>(made), CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* made) {
  return create(made, Attributes{{CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 7}});
}
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t made) {
  return delete &behind<Attributes>(made), CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t made,
                                                    cublasLtMatmulPreferenceAttributes_t which,
                                                    const void* value, std::size_t size) {
  return set_attribute(behind<Attributes>(made), which, value, size,
                       {{CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 8},
                        {CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 4}});
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t* results,
                                              int* found) {
  auto& limits = behind<Attributes>(preference);
  const Index k = behind<Operation>(operation).set[CUBLASLT_MATMUL_DESC_TRANSA] == CUBLAS_OP_T
                      ? behind<Matrix>(a).rows
                      : behind<Matrix>(a).cols;
  if (k == 1 || behind<Matrix>(d).rows == 1)
    return failure(CUBLAS_STATUS_INVALID_VALUE, "a weight has one row or column");
  const bool no_fp8 = fault("no-fp8") && behind<Matrix>(a).type == CUDA_R_8F_E4M3;
  *found = fault("no-heuristic") || no_fp8 ? 0 : 1;
  results[0] = {std::bit_cast<cublasLtMatmulAlgo_t>(usual_choice(
      behind<Matrix>(d), k, limits[CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK],
      limits[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES],
      static_cast<int>(behind<Operation>(operation).set[CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET])))};
  return valid_if(wanted > 0);
}
cublasStatus_t cublasLtMatmulAlgoGetIds(cublasLtHandle_t, cublasComputeType_t, cudaDataType_t,
                                        cudaDataType_t, cudaDataType_t, cudaDataType_t,
                                        cudaDataType_t, int wanted, int* ids, int* found) {
  *found = std::min(wanted, 3);
  std::copy_n(std::array{21, 41, 66}.begin(), *found, ids);
  return valid_if(wanted > 0);
}
cublasStatus_t cublasLtMatmulAlgoInit(cublasLtHandle_t, cublasComputeType_t, cudaDataType_t,
                                      cudaDataType_t, cudaDataType_t, cudaDataType_t,
                                      cudaDataType_t, int id, cublasLtMatmulAlgo_t* algo) {
  *algo = std::bit_cast<cublasLtMatmulAlgo_t>(Algo{static_cast<std::uint32_t>(id)});
  return valid_if(id == 21 || id == 41 || id == 66);
}
cublasStatus_t cublasLtMatmulAlgoCapGetAttribute(const cublasLtMatmulAlgo_t* algo,
                                                 cublasLtMatmulAlgoCapAttributes_t which, void* out,
                                                 std::size_t size, std::size_t* written) {
  const std::uint32_t id = std::bit_cast<Algo>(*algo)[0];
  std::map<int, std::vector<std::uint32_t>> values{
      {CUBLASLT_ALGO_CAP_TILE_IDS, {CUBLASLT_MATMUL_TILE_32x32, CUBLASLT_MATMUL_TILE_64x64}},
      {CUBLASLT_ALGO_CAP_STAGES_IDS,
       {id == 21 ? CUBLASLT_MATMUL_STAGES_32x3 : CUBLASLT_MATMUL_STAGES_64xAUTO}},
      {CUBLASLT_ALGO_CAP_SPLITK_SUPPORT, {id == 41 ? 0U : 1U}},
      {CUBLASLT_ALGO_CAP_REDUCTION_SCHEME_MASK, {7}},
      {CUBLASLT_ALGO_CAP_CTA_SWIZZLING_SUPPORT, {1}}};
  *written = 4 * values[which].size();
  if (size == 0) return valid_if(*written > 0);
  return valid_if(size == *written && std::memcpy(out, values[which].data(), size) != nullptr);
}
cublasStatus_t cublasLtMatmulAlgoConfigGetAttribute(const cublasLtMatmulAlgo_t* algo,
                                                    cublasLtMatmulAlgoConfigAttributes_t which,
                                                    void* out, std::size_t size,
                                                    std::size_t* written) {
  *written = kConfigSizes.at(which);
  return valid_if(size == *written &&
                  std::memcpy(out, &std::bit_cast<Algo>(*algo).at(which), size) != nullptr);
}
cublasStatus_t cublasLtMatmulAlgoConfigSetAttribute(cublasLtMatmulAlgo_t* algo,
                                                    cublasLtMatmulAlgoConfigAttributes_t which,
                                                    const void* value, std::size_t size) {
  return valid_if(which != CUBLASLT_ALGO_CONFIG_ID && size == kConfigSizes.at(which) &&
                  std::memcpy(reinterpret_cast<std::uint32_t*>(algo) + which, value, size) !=
                      nullptr);
}
cublasStatus_t cublasLtMatmulAlgoCheck(cublasLtHandle_t, cublasLtMatmulDesc_t,
                                       cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                       cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                       const cublasLtMatmulAlgo_t* algo,
                                       cublasLtMatmulHeuristicResult_t* result) {
  result->workspaceSize = std::bit_cast<Algo>(*algo)[2] > 1 ? 4096 : 0;
  return runs(std::bit_cast<Algo>(*algo))
             ? CUBLAS_STATUS_SUCCESS
             : failure(CUBLAS_STATUS_NOT_SUPPORTED, "no kernel has this configuration");
}
cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t operation, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_form, const void* b,
                              cublasLtMatrixLayout_t b_form, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_form, void* d, cublasLtMatrixLayout_t d_form,
                              const cublasLtMatmulAlgo_t* algo, void* workspace,
                              std::size_t workspace_size, cudaStream_t) {
  const auto fields = std::bit_cast<Algo>(*algo);
  const bool has_workspace =
      host_memory(workspace, static_cast<Index>(workspace_size)) != nullptr &&
      reinterpret_cast<std::uintptr_t>(workspace) % 256 == 0;
  if (c != d || c_form != d_form || !has_workspace) return CUBLAS_STATUS_INVALID_VALUE;
  if (!runs(fields) || fault("lt-refuses") || (fields[0] == 21 && fault("refuses-to-start")))
    return failure(CUBLAS_STATUS_NOT_SUPPORTED, "a pointer is not aligned");
  if (fault("lt-fails"))
    return failure(CUBLAS_STATUS_EXECUTION_FAILED, "the kernel could not be launched");
  return multiply(behind<Operation>(operation), fields, a, behind<Matrix>(a_form), b,
                  behind<Matrix>(b_form), alpha, beta, d, behind<Matrix>(d_form));
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  return *handle = reinterpret_cast<cublasHandle_t>(&math_mode), valid_if(has_context());
}
cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t mode) {
  return std::memcpy(&math_mode, &mode, sizeof(mode)), valid_if((math_mode & ~19) == 0);
}
cublasStatus_t cublasSetSmCountTarget(cublasHandle_t, int count) {
  return classic_sm_count = count, valid_if(count >= 0);
}
cublasStatus_t cublasSetWorkspace(cublasHandle_t, void* workspace, std::size_t size) {
  return classic_workspace = size,
         valid_if(host_memory(workspace, static_cast<Index>(size)) != nullptr);
}
cublasStatus_t cublasSgemm(cublasHandle_t, cublasOperation_t a_op, cublasOperation_t b_op, int m,
                           int n, int k, const float* alpha, const float* a, int lda,
                           const float* b, int ldb, const float* beta, float* c, int ldc) {
  const auto compute =
      math_mode == CUBLAS_TF32_TENSOR_OP_MATH ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F;
  return classic_call({compute, CUDA_R_32F, {}}, a_op, b_op, {m, n, k}, alpha, a, CUDA_R_32F, lda,
                      b, ldb, beta, c, CUDA_R_32F, ldc);
}
cublasStatus_t cublasGemmEx(cublasHandle_t, cublasOperation_t a_op, cublasOperation_t b_op, int m,
                            int n, int k, const void* alpha, const void* a, cudaDataType a_type,
                            int lda, const void* b, cudaDataType b_type, int ldb, const void* beta,
                            void* c, cudaDataType c_type, int ldc, cublasComputeType_t compute,
                            cublasGemmAlgo_t algo) {
  if (a_type != b_type || algo != CUBLAS_GEMM_DEFAULT_TENSOR_OP ||
      (c_type != a_type && c_type != CUDA_R_32F) || (fault("no-bf16") && a_type == CUDA_R_16BF))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  return classic_call({compute, compute == CUBLAS_COMPUTE_16F ? CUDA_R_16F : CUDA_R_32F, {}}, a_op,
                      b_op, {m, n, k}, alpha, a, a_type, lda, b, ldb, beta, c, c_type, ldc);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
