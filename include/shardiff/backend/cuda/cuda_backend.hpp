#pragma once

#include "shardiff/backend/backend.hpp"

// What the rest of the program sees of CUDA. A build without it has no_cuda.cpp behind this.
namespace shardiff {

// True also for a GPU that is there but cannot be used, so that `auto` fails instead of hiding it.
[[nodiscard]] bool gpu_is_present();
[[nodiscard]] Index gpu_count();
[[nodiscard]] std::unique_ptr<Backend> make_cuda_backend(const BackendSettings& settings);

struct Probe {
  std::string name;
  bool found;
  std::string detail;  // a version, or why it was not found
};
[[nodiscard]] std::vector<Probe> probe_cuda(const LibraryPaths& paths);

// d[i] = c[i] + a[i, :] . b[i, :] on the tensor cores. k is a multiple of 16.
// `input` is fp16, bf16 or tf32, and d has c's dtype.
[[nodiscard]] Tensor tensor_core_dots_on_gpu(const BackendSettings& settings, DType input,
                                             const Tensor& a, const Tensor& b, const Tensor& c);

// What cuBLASLt says that each of its algorithms for a dtype can do, a line each.
[[nodiscard]] Strings algorithm_capabilities(const BackendSettings& settings, DType dtype);

}  // namespace shardiff
