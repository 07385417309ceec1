#pragma once

#include <span>
#include <string>

#include "shardiff/backend/backend.hpp"

namespace shardiff {

// One kind of tensor-core instruction. docs/simulator.md gives the arithmetic and its sources.
struct TensorCore {
  DType input;
  DType accumulator;      // fp32 or fp16
  int block;              // products added at once
  int aligned_bits;       // fraction bits that each term keeps on alignment
  int result_bits;        // fraction bits of an fp32 result
  int exponent_floor;     // terms are aligned to no less than this
  bool via_fp16 = false;  // fp8 through mma.sync on Hopper and Blackwell
};

[[nodiscard]] Strings simulated_gpus();

// The simulated GPU with the same arithmetic as a real one: "h200" gives "h100".
[[nodiscard]] std::string simulated_gpu_for(const std::string& gpu);
[[nodiscard]] std::string simulated_gpu_for_capability(const std::string& capability);

// Throws Unsupported where the GPU has no such instruction.
[[nodiscard]] TensorCore tensor_core(const std::string& gpu, DType input, DType accumulator);

// c + sum(a[k] b[k]), block by block, in plain integer arithmetic: the oracle.
// The operands are values of the input type, held in fp32.
[[nodiscard]] float tensor_core_dot(const TensorCore& core, std::span<const float> a,
                                    std::span<const float> b, float c);

// The same for a [m, k] times b [k, n] with c = 0, vectorised across columns and threaded.
// Accumulation starts a new block at the beginning of each of `runs`.
struct SimulatedProduct {
  const float* a;
  const float* b;
  Index m;
  Index n;
  Index k;
  std::vector<Range> runs;
  bool promote = false;  // each run starts from zero, and their results are added in fp32
};
void tensor_core_product(const TensorCore& core, const SimulatedProduct& product, float* out);

// One element of that product, by the oracle.
[[nodiscard]] float tensor_core_element(const TensorCore& core, const SimulatedProduct& product,
                                        Index row, Index col);

}  // namespace shardiff
