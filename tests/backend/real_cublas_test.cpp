// What NVIDIA's own library does without a GPU: it loads, takes descriptors, and logs.
#include <iostream>

#include "../../src/backend/cuda/logger.hpp"
#include "../support.hpp"
#include "backend/cuda/matmul.hpp"
#include "shardiff/backend/cuda/cublas_log.hpp"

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
  MatmulShape on_fewer = shape;
  on_fewer.sm_count = 16;
  CHECK_NOTHROW(MatmulDescriptors(*lt, on_fewer, nullptr));
  CHECK_NOTHROW(make_preference(*lt, 1 << 20, CUBLASLT_REDUCTION_SCHEME_MASK));

  const std::string name =
      "id=0,tile=128x128,stages=64x3,inner=MMA16816,cluster=2x1x1,split-k=3,swizzle=1,custom=2,"
      "scheme=output-type";
  cublasLtMatmulAlgo_t algo{};
  REQUIRE(write_fields(*lt, fields_of(parse_algo(name)), algo));
  CHECK(algo_text(config_of(read_fields(*lt, algo))) == name);
}

TEST_CASE("the real cuBLASLt keeps a scheduling mode that is written back") {
  const CublasLt* lt = real_library();
  if (lt == nullptr) return;
  cublasLtMatmulAlgo_t algo{};
  if (!write_fields(*lt, fields_of(parse_algo("id=0,scheduling=1")), algo)) {
    std::cout << "SKIPPED the test of the scheduling mode: this cuBLASLt has none\n";
    return;
  }
  cublasLtMatmulAlgo_t rebuilt{};
  REQUIRE(write_fields(*lt, read_fields(*lt, algo), rebuilt));
  CHECK(algo_text(config_of(read_fields(*lt, rebuilt))) == "id=0,scheduling=1");
  CHECK(std::ranges::equal(algo.data, rebuilt.data));
}

TEST_CASE("the real cuBLASLt's own words follow its status") {
  const CublasLt* lt = real_library();
  if (lt == nullptr) return;
  listen_to_logger(*lt);
  const cublasLtMatmulAlgo_t blank{};
  std::uint32_t mask = 0;
  std::size_t written = 0;
  const auto status = lt->cublasLtMatmulAlgoCapGetAttribute(
      &blank, CUBLASLT_ALGO_CAP_REDUCTION_SCHEME_MASK, &mask, sizeof(mask), &written);
  const std::string name = lt->cublasLtGetStatusName(status);
  CHECK(lt->describe(status).starts_with(name + " (Failed to "));
  CHECK(lt->describe(status) == name);
}

TEST_CASE("descriptors are read as the real cuBLASLt prints them") {
  const CublasLt* lt = real_library();
  if (lt == nullptr) return;
  const Tensor x = filled(DType::e4m3, {48, 512}, 0);
  const MatmulShape shape(Gemm{Pass::forward, x, filled(DType::e4m3, {256, 512}, 0), DType::bf16});
  const MatmulDescriptors made(*lt, shape, &x);
  // With no device the check fails, but it logs its arguments first.
  const auto logged = [&] {
    constexpr int kApiMask = 16;
    real_log.clear();
    listen_to_logger(*lt);
    lt->cublasLtLoggerSetCallback(
        [](int, const char*, const char* message) { real_log = message; });
    lt->cublasLtLoggerSetMask(kApiMask);
    const cublasLtMatmulAlgo_t algo{};
    cublasLtMatmulHeuristicResult_t result{};
    lt->cublasLtMatmulAlgoCheck(nullptr, made.operation.get(), made.a.get(), made.b.get(),
                                made.d.get(), made.d.get(), &algo, &result);
    const auto gemm = parse_descriptors(real_log);
    lt->cublasLtLoggerSetMask(0);
    return gemm.value_or(LoggedGemm{});
  };
  CHECK(logged().problem() == "forward 48x256x512 e4m3 -> bf16 + bias");

  const auto set = [&](int attribute, auto value) {
    return lt->cublasLtMatmulDescSetAttribute(
               made.operation.get(), static_cast<cublasLtMatmulDescAttributes_t>(attribute),
               static_cast<const void*>(&value), sizeof(value)) == CUBLAS_STATUS_SUCCESS;
  };
  const auto set_layout = reinterpret_cast<decltype(&::cublasLtMatrixLayoutSetAttribute)>(
      lt->library.symbol("cublasLtMatrixLayoutSetAttribute"));
  const std::int32_t row_major = CUBLASLT_ORDER_ROW;
  const std::int32_t e5m2 = CUDA_R_8F_E5M2;
  REQUIRE(set_layout(made.a.get(), CUBLASLT_MATRIX_LAYOUT_ORDER, &row_major, 4) == 0);
  REQUIRE(set_layout(made.b.get(), CUBLASLT_MATRIX_LAYOUT_TYPE, &e5m2, 4) == 0);
  REQUIRE(set(CUBLASLT_MATMUL_DESC_EPILOGUE, std::uint32_t{CUBLASLT_EPILOGUE_GELU}));
  REQUIRE(set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, std::int8_t{1}));
  REQUIRE(set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, static_cast<const void*>(&x)));
  REQUIRE(set(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, std::int32_t{100}));
  Strings expected{"A.order=ORDER_ROW", "B.type=e5m2", "epilogue=EPILOGUE_GELU", "aScalePointer",
                   "fastAccumulationFlag=1"};
  constexpr int kAScaleMode = 31;  // from cuBLAS 12.8 on
  if (set(kAScaleMode, std::int32_t{2}))
    expected.insert(expected.begin() + 3, "aScaleMode=VEC32_UE8M0");
  const LoggedGemm changed = logged();
  CHECK(changed.settings == expected);
  CHECK(std::tuple(changed.sm_count, changed.bias, changed.pass.has_value()) ==
        std::tuple(100, false, false));
}

}  // namespace shardiff
