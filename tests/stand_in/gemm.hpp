#pragma once

#include <cublasLt.h>

#include <array>
#include <map>

#include "shardiff/numeric/dtype.hpp"
#include "stand_in.hpp"

// Three algorithm ids: 66 (split-K, the usual choice), 21 (the remainder of k first) and 41, whose
// schedule shardiff does not know. Most faults are planted in id 21.
namespace stand_in {

using shardiff::Index;
using Attributes = std::map<int, std::uint64_t>;

struct Matrix {
  cudaDataType type;
  Index rows, cols, ld;
};
struct Operation {
  cublasComputeType_t compute;
  cudaDataType scale;
  Attributes set;
};
// Indexed by cublasLtMatmulAlgoConfigAttributes_t.
using Algo = std::array<std::uint32_t, 16>;
inline constexpr std::size_t kSchedulingMode = 10;

Algo usual_choice(const Matrix& d, Index k, std::uint64_t scheme_mask, std::size_t workspace,
                  int sm_count);
bool runs(const Algo& algo);

// D = op(A) op(B) + beta D + bias.
cublasStatus_t multiply(const Operation& operation, const Algo& algo, const void* a,
                        const Matrix& a_form, const void* b, const Matrix& b_form,
                        const void* alpha, const void* beta, void* d, const Matrix& d_form);

// Gives the logger the reason, as cuBLASLt does, and returns the status.
cublasStatus_t failure(cublasStatus_t status, const char* reason);

}  // namespace stand_in
