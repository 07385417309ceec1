// Takes the place of the CUDA backend in a build without nvcc.
#include <cstdlib>
#include <filesystem>

#include "shardiff/backend/cuda/cuda_backend.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

constexpr const char* kNotBuilt =
    "this shardiff was built without CUDA: build it where nvcc is installed, or with scripts/wheel "
    "--conda. Or give --backend cpu";

}  // namespace

bool gpu_is_present() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  return std::filesystem::exists("/dev/nvidiactl") && (visible == nullptr || *visible != '\0');
}

Index gpu_count() { throw BackendError(kNotBuilt); }

std::unique_ptr<Backend> make_cuda_backend(const BackendSettings& /*settings*/) {
  throw BackendError(kNotBuilt);
}

std::vector<Probe> probe_cuda(const LibraryPaths& /*paths*/) {
  return {{"cuda", false, kNotBuilt}};
}

Tensor tensor_core_dots_on_gpu(const BackendSettings& /*settings*/, DType /*input*/,
                               const Tensor& /*a*/, const Tensor& /*b*/, const Tensor& /*c*/) {
  throw BackendError(kNotBuilt);
}

Strings algorithm_capabilities(const BackendSettings& /*settings*/, DType /*dtype*/) {
  throw BackendError(kNotBuilt);
}

}  // namespace shardiff
