#pragma once

#include "shardiff/backend/backend.hpp"
#include "shardiff/numeric/buffer.hpp"

namespace shardiff {

// The --algo that sums each element over ascending k with fused multiply-adds, whatever the shape.
inline constexpr const char* kOrderedAlgorithm = "ordered";

[[nodiscard]] std::unique_ptr<Backend> make_cpu_backend();

// That same product. It is also a GPU's plain fp32 GEMM.
void ordered_product(const Gemm& gemm, float* out);

// A GEMM's operand in fp32, stored as it was or transposed, and rounded to TF32 if asked.
[[nodiscard]] Buffer<float> widened_operand(const Tensor& matrix, bool tf32,
                                            bool transpose = false);

}  // namespace shardiff
