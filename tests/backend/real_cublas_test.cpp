// What NVIDIA's own library does without a GPU: it loads, takes descriptors, and logs.
#include <iostream>

#include "../support.hpp"
#include "shardiff/backend/cuda/matmul.hpp"

namespace shardiff {
namespace {

const CublasLt* real_library() {
  try {
    std::ignore = cublas({});
    return &cublas_lt({});
  } catch (const BackendError& error) {
    std::cout << "SKIPPED the tests of the real cuBLASLt: " << error.what() << '\n';
    return nullptr;
  }
}

std::string real_log;

}  // namespace

TEST_CASE("the real cuBLASLt takes every attribute at the size that is passed") {
  const CublasLt* lt = real_library();
  if (lt == nullptr) return;
  const Tensor x = filled(DType::bf16, {8, 32}, 0);
  const MatmulShape shape(Gemm{Pass::forward, x, filled(DType::bf16, {16, 32}, 0), DType::bf16});
  CHECK(std::tuple(shape.m, shape.n, shape.k, shape.lda, shape.a_op, shape.b_op) ==
        std::tuple(16, 8, 32, 32, CUBLAS_OP_T, CUBLAS_OP_N));
  CHECK_NOTHROW(MatmulDescriptors(*lt, shape, &x));
  CHECK_NOTHROW(make_preference(*lt, 1 << 20, CUBLASLT_REDUCTION_SCHEME_MASK));

  const std::string name =
      "id=0,tile=128x128,stages=64x3,inner=MMA16816,cluster=2x1x1,split-k=3,swizzle=1,custom=2,"
      "scheme=output-type";
  cublasLtMatmulAlgo_t algo{};
  REQUIRE(write_fields(*lt, fields_of(parse_algo(name)), algo));
  CHECK(algo_text(config_of(read_fields(*lt, algo))) == name);
}

TEST_CASE("the real cuBLASLt's logger calls back") {
  const CublasLt* lt = real_library();
  if (lt == nullptr) return;
  constexpr int kApiMask = 16;
  REQUIRE(lt->cublasLtLoggerOpenFile("/dev/null") == CUBLAS_STATUS_SUCCESS);
  REQUIRE(lt->cublasLtLoggerSetCallback([](int, const char* function, const char*) {
    real_log += function;
  }) == CUBLAS_STATUS_SUCCESS);
  REQUIRE(lt->cublasLtLoggerSetMask(kApiMask) == CUBLAS_STATUS_SUCCESS);
  std::ignore = make_preference(*lt, 0, 0);
  lt->cublasLtLoggerSetMask(0);
  CHECK(real_log.find("cublasLtMatmulPreferenceSetAttribute") != std::string::npos);
}

}  // namespace shardiff
