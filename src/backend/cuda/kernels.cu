// The device's entry points. The norm and clipping arithmetic is the host's, from kernels.hpp.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <mma.h>

#include "shardiff/backend/kernels.hpp"

namespace shardiff {
namespace {

struct BlockTeam {
  template <class Work>
  __device__ void each(Index count, Work work) const {
    for (Index i = threadIdx.x; i < count; i += blockDim.x) work(i);
    __syncthreads();
  }
};

template <class K>
__device__ void run_block(const K& kernel) {
  __shared__ typename K::Shared shared;
  kernel(BlockTeam{}, blockIdx.x, shared);
}

// One warp takes one dot product, as element [0, 0] of a product whose other operands are zero.
template <class Stored, class Element, class Accumulator, int Depth>
__device__ void dot_on_tensor_cores(const TensorCoreDots& dots) {
  namespace wmma = nvcuda::wmma;
  constexpr int kSide = 16;
  __shared__ __align__(32) Stored a[kSide * Depth];
  __shared__ __align__(32) Stored b[kSide * Depth];
  __shared__ __align__(32) Accumulator c[kSide * kSide];
  const BlockTeam warp;
  const Index first = blockIdx.x * dots.k;
  wmma::fragment<wmma::matrix_a, kSide, kSide, Depth, Element, wmma::row_major> left;
  wmma::fragment<wmma::matrix_b, kSide, kSide, Depth, Element, wmma::col_major> right;
  wmma::fragment<wmma::accumulator, kSide, kSide, Depth, Accumulator> sum;
  warp.each(kSide * kSide,
            [&](Index i) { c[i] = Accumulator(i == 0 ? dots.c[blockIdx.x] : 0.0F); });
  wmma::load_matrix_sync(sum, c, kSide, wmma::mem_row_major);
  for (Index k = 0; k < dots.k; k += Depth) {
    warp.each(kSide * Depth, [&](Index i) {
      a[i] = Stored(i < Depth ? dots.a[first + k + i] : 0.0F);
      b[i] = Stored(i < Depth ? dots.b[first + k + i] : 0.0F);
    });
    wmma::load_matrix_sync(left, a, Depth);
    wmma::load_matrix_sync(right, b, Depth);
    wmma::mma_sync(sum, left, right, sum);
    __syncthreads();
  }
  wmma::store_matrix_sync(c, sum, kSide, wmma::mem_row_major);
  __syncthreads();
  if (threadIdx.x == 0) dots.c[blockIdx.x] = static_cast<float>(c[0]);
}

}  // namespace

extern "C" {
__global__ void row_moments(const RowMoments kernel) { run_block(kernel); }
__global__ void norm_output(const NormOutput kernel) { run_block(kernel); }
__global__ void row_gradient_sums(const RowGradientSums kernel) { run_block(kernel); }
__global__ void norm_grad_input(const NormGradInput kernel) { run_block(kernel); }
__global__ void column_sums(const ColumnSums kernel) { run_block(kernel); }
__global__ void chunk_powers(const ChunkPowers kernel) { run_block(kernel); }
__global__ void scale_values(const ScaleValues kernel) { run_block(kernel); }
__global__ void fingerprint(const Fingerprint kernel) { run_block(kernel); }

__global__ void tensor_core_dots(const TensorCoreDots dots) {
  if (dots.input == DType::fp16 && dots.accumulator == DType::fp16)
    dot_on_tensor_cores<__half, __half, __half, 16>(dots);
  if (dots.input == DType::fp16 && dots.accumulator == DType::fp32)
    dot_on_tensor_cores<__half, __half, float, 16>(dots);
#if __CUDA_ARCH__ >= 800
  if (dots.input == DType::bf16) dot_on_tensor_cores<__nv_bfloat16, __nv_bfloat16, float, 16>(dots);
  if (dots.input == DType::tf32)
    dot_on_tensor_cores<float, nvcuda::wmma::precision::tf32, float, 8>(dots);
#endif
}
}

}  // namespace shardiff
