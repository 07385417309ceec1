#pragma once

// Marks code that both the host compiler and nvcc compile.
#ifdef __CUDACC__
#define SHARDIFF_HOST_DEVICE __host__ __device__
#else
#define SHARDIFF_HOST_DEVICE
#endif

// Compiles a loop for AVX-512, AVX2 and plain x86-64, and picks one at run time. With contraction
// off and no reassociation, all three give the same bits. The sanitizers start too late for it.
#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__) && \
    !defined(__SANITIZE_ADDRESS__)
#define SHARDIFF_VECTORISED \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), flatten))
#else
#define SHARDIFF_VECTORISED
#endif
