#pragma once

#include <cublasLt.h>
#include <cublas_v2.h>
#include <cuda.h>

#include <string>

#include "shardiff/backend/settings.hpp"

// The driver and NVIDIA's libraries are opened at run time, so that one binary starts anywhere
// and can use the very files that the user's PyTorch does.
namespace shardiff {

class SharedLibrary {
 public:
  // Opens the first that loads, and never closes it. Throws BackendError with the first reason.
  SharedLibrary(std::string what, const Strings& candidates, std::string_view advice);
  [[nodiscard]] void* symbol(const char* name) const;

 private:
  std::string what_;
  void* handle_ = nullptr;
};

// A member with the type and name of a library function. The header's macros add any _v2.
#define SHARDIFF_QUOTED(name) #name
// NOLINTBEGIN(bugprone-macro-parentheses): it declares a name
#define SHARDIFF_IMPORT(name) \
  decltype(&::name) name =    \
      reinterpret_cast<decltype(&::name)>(library.symbol(SHARDIFF_QUOTED(name)))

// NOLINTEND(bugprone-macro-parentheses)

struct Driver {
  SharedLibrary library;
  SHARDIFF_IMPORT(cuInit);
  SHARDIFF_IMPORT(cuGetErrorString);
  SHARDIFF_IMPORT(cuDriverGetVersion);
  SHARDIFF_IMPORT(cuDeviceGetCount);
  SHARDIFF_IMPORT(cuDeviceGet);
  SHARDIFF_IMPORT(cuDeviceGetName);
  SHARDIFF_IMPORT(cuDeviceGetAttribute);
  SHARDIFF_IMPORT(cuDevicePrimaryCtxRetain);
  SHARDIFF_IMPORT(cuCtxSetCurrent);
  SHARDIFF_IMPORT(cuMemAlloc);
  SHARDIFF_IMPORT(cuMemFree);
  SHARDIFF_IMPORT(cuMemcpyHtoD);
  SHARDIFF_IMPORT(cuMemcpyDtoH);
  SHARDIFF_IMPORT(cuMemsetD8);
  SHARDIFF_IMPORT(cuModuleLoadData);
  SHARDIFF_IMPORT(cuModuleGetFunction);
  SHARDIFF_IMPORT(cuLaunchKernel);
  SHARDIFF_IMPORT(cuStreamQuery);
  SHARDIFF_IMPORT(cuEventCreate);
  SHARDIFF_IMPORT(cuEventRecord);
  SHARDIFF_IMPORT(cuEventSynchronize);
  // CUDA 13's header would pick a _v2 that older drivers lack.
  decltype(&::cuEventElapsedTime) elapsed_time =
      reinterpret_cast<decltype(&::cuEventElapsedTime)>(library.symbol("cuEventElapsedTime"));

  void check(CUresult status, std::string_view doing) const;
};

struct CublasLt {
  SharedLibrary library;
  SHARDIFF_IMPORT(cublasLtCreate);
  SHARDIFF_IMPORT(cublasLtGetVersion);
  SHARDIFF_IMPORT(cublasLtGetStatusName);
  SHARDIFF_IMPORT(cublasLtMatmulDescCreate);
  SHARDIFF_IMPORT(cublasLtMatmulDescDestroy);
  SHARDIFF_IMPORT(cublasLtMatmulDescSetAttribute);
  SHARDIFF_IMPORT(cublasLtMatrixLayoutCreate);
  SHARDIFF_IMPORT(cublasLtMatrixLayoutDestroy);
  SHARDIFF_IMPORT(cublasLtMatmulPreferenceCreate);
  SHARDIFF_IMPORT(cublasLtMatmulPreferenceDestroy);
  SHARDIFF_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  SHARDIFF_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  SHARDIFF_IMPORT(cublasLtMatmulAlgoGetIds);
  SHARDIFF_IMPORT(cublasLtMatmulAlgoInit);
  SHARDIFF_IMPORT(cublasLtMatmulAlgoCheck);
  SHARDIFF_IMPORT(cublasLtMatmulAlgoCapGetAttribute);
  SHARDIFF_IMPORT(cublasLtMatmulAlgoConfigGetAttribute);
  SHARDIFF_IMPORT(cublasLtMatmulAlgoConfigSetAttribute);
  SHARDIFF_IMPORT(cublasLtMatmul);
  SHARDIFF_IMPORT(cublasLtLoggerSetCallback);
  SHARDIFF_IMPORT(cublasLtLoggerSetMask);
  SHARDIFF_IMPORT(cublasLtLoggerOpenFile);

  // The status's name, with what the library has just logged about it.
  [[nodiscard]] std::string describe(cublasStatus_t status) const;
  // Throws Unsupported for a refusal, and BackendError for a failure.
  void check(cublasStatus_t status, std::string_view doing) const;
};

// The header overloads cublasGemmEx for C++, so its type is spelt out.
using GemmExFunction = cublasStatus_t (*)(cublasHandle_t, cublasOperation_t, cublasOperation_t, int,
                                          int, int, const void*, const void*, cudaDataType, int,
                                          const void*, cudaDataType, int, const void*, void*,
                                          cudaDataType, int, cublasComputeType_t, cublasGemmAlgo_t);
static_assert(requires { static_cast<GemmExFunction>(&::cublasGemmEx); });

struct Cublas {
  SharedLibrary library;
  SHARDIFF_IMPORT(cublasCreate);
  SHARDIFF_IMPORT(cublasSetMathMode);
  SHARDIFF_IMPORT(cublasSetSmCountTarget);
  SHARDIFF_IMPORT(cublasSetWorkspace);
  SHARDIFF_IMPORT(cublasSgemm);
  GemmExFunction gemm_ex = reinterpret_cast<GemmExFunction>(library.symbol("cublasGemmEx"));
};

[[nodiscard]] const Driver& driver();
// The first call in a process settles which files are used.
[[nodiscard]] const CublasLt& cublas_lt(const LibraryPaths& paths);
[[nodiscard]] const Cublas& cublas(const LibraryPaths& paths);
[[nodiscard]] SharedLibrary open_nccl(const LibraryPaths& paths);
[[nodiscard]] std::string cublas_version(const CublasLt& lt);
[[nodiscard]] std::string nccl_version(const SharedLibrary& nccl);

}  // namespace shardiff
