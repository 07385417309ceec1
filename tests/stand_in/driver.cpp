#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "shardiff/backend/kernels.hpp"
#include "shardiff/backend/sim/tensor_core.hpp"
#include "shardiff/numeric/text.hpp"
#include "stand_in.hpp"

namespace stand_in {
namespace {

using shardiff::Index;

std::mutex memory_lock;
// Never destroyed, since the program frees device memory from its own destructors.
auto& allocations = *new std::map<std::uint64_t, std::shared_ptr<std::byte>>;
auto& sizes = *new std::map<std::uint64_t, std::uint64_t>;
std::uint64_t next_address = std::uint64_t{1} << 56U;
bool started = false;
thread_local bool context_is_current = false;

std::atomic<Ending> queued_ending = Ending::normal;
std::atomic<std::uint64_t> last_gemm = 0;
float clock_microseconds = 0;
std::list<float> event_times;

CUresult given(bool valid) {
  if (queued_ending == Ending::illegal_address) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if (!context_is_current) return CUDA_ERROR_INVALID_CONTEXT;
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

std::byte* memory_at(CUdeviceptr address, std::size_t size) {
  last_gemm = 0;
  return host_memory(std::bit_cast<void*>(address), static_cast<Index>(size));
}

template <class K>
bool run_if_named(const std::string& name, unsigned blocks, void* arguments, bool& valid) {
  if (name != K::kName) return false;
  K kernel = *static_cast<K*>(arguments);
  valid = kernel.blocks() == blocks;
  kernel.spans([&]<class T>(shardiff::Span<T>& span) {
    span.data = reinterpret_cast<T*>(host_memory(span.data, span.size * Index{sizeof(T)}));
    valid = valid && (span.data != nullptr || span.size == 0);
  });
  if (valid) shardiff::run_on_host(kernel);
  return true;
}

bool run_dots(const shardiff::TensorCoreDots& dots, Index cases) {
  const auto floats = [](const float* device, Index count) {
    return reinterpret_cast<float*>(host_memory(device, 4 * count));
  };
  const float* a = floats(dots.a, cases * dots.k);
  const float* b = floats(dots.b, cases * dots.k);
  float* c = floats(dots.c, cases);
  auto core = shardiff::tensor_core("h100", dots.input, dots.accumulator);
  if (dots.input == shardiff::DType::tf32) core.block = 4;
  const auto k = static_cast<std::size_t>(dots.k);
  if (a == nullptr || b == nullptr || c == nullptr || k % 16 != 0) return false;
  for (Index i = 0; i < cases; ++i)
    c[i] = shardiff::tensor_core_dot(core, {a + (i * dots.k), k}, {b + (i * dots.k), k}, c[i]);
  return true;
}

}  // namespace

bool fault(std::string_view name) {
  const char* asked = std::getenv("STAND_IN_FAULT");
  return asked != nullptr && std::ranges::count(shardiff::split(asked, ','), name) > 0;
}

bool queue_gemm(std::uint64_t identity, Ending ending) {
  clock_microseconds += 10;
  if (ending != Ending::normal) queued_ending = ending;
  return last_gemm.exchange(identity) != identity;
}

bool has_context() { return context_is_current; }

std::byte* host_memory(const void* device, Index size) {
  const std::scoped_lock hold(memory_lock);
  const auto address = reinterpret_cast<std::uint64_t>(device);
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return nullptr;
  --found;
  return address + static_cast<std::uint64_t>(size) <= found->first + sizes[found->first]
             ? found->second.get() + (address - found->first)
             : nullptr;
}

}  // namespace stand_in

using stand_in::fault;
using stand_in::given;
using stand_in::memory_at;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
extern "C" {
CUresult cuInit(unsigned flags) {
  stand_in::started = flags == 0 && !fault("no-device");
  return stand_in::started ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}
CUresult cuGetErrorString(CUresult status, const char** text) {
  *text = status == CUDA_ERROR_ILLEGAL_ADDRESS ? "an illegal address" : "a stand-in's error";
  return CUDA_SUCCESS;
}
CUresult cuDriverGetVersion(int* version) { return *version = 13000, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* count) {
  return *count = 2, stand_in::started ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return *device = ordinal, ordinal < 2 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetName(char* name, int size, CUdevice) {
  return std::strncpy(name, "Stand-in GPU", static_cast<std::size_t>(size)), CUDA_SUCCESS;
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  const int major = fault("ampere") ? 8 : 9;
  if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) return *value = 132, CUDA_SUCCESS;
  return *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? major : 0, CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  *context = reinterpret_cast<CUcontext>(&stand_in::started);
  return fault("busy") ? CUDA_ERROR_DEVICE_UNAVAILABLE : CUDA_SUCCESS;
}
CUresult cuCtxSetCurrent(CUcontext context) {
  return stand_in::context_is_current = context != nullptr, CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t size) {
  if (fault("out-of-memory")) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::scoped_lock hold(stand_in::memory_lock);
  *address = stand_in::next_address;
  stand_in::next_address += ((size / 256) + 2) * 256;
  // Workspaces are large and never touched, and calloc leaves their pages unmapped.
  void* memory = size > std::size_t{8} << 20U ? std::calloc(size, 1) : std::malloc(size);
  stand_in::allocations[*address] = {static_cast<std::byte*>(memory), std::free};
  stand_in::sizes[*address] = size;
  return given(size > 0);
}
CUresult cuMemFree(CUdeviceptr address) {
  const std::scoped_lock hold(stand_in::memory_lock);
  if (stand_in::allocations.erase(address) == 0) std::abort();
  return CUDA_SUCCESS;
}
CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, std::size_t size) {
  std::byte* memory = memory_at(target, size);
  return given(memory != nullptr && std::memcpy(memory, source, size) != nullptr);
}
CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, std::size_t size) {
  const std::byte* memory = memory_at(source, size);
  return given(memory != nullptr && std::memcpy(target, memory, size) != nullptr);
}
CUresult cuMemsetD8(CUdeviceptr target, unsigned char byte, std::size_t size) {
  std::byte* memory = memory_at(target, size);
  return given(memory != nullptr && std::memset(memory, byte, size) != nullptr);
}

// A module is the real fat binary, so a kernel that nvcc did not compile is not found.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = static_cast<CUmodule>(const_cast<void*>(image));
  return fault("old-driver") ? CUDA_ERROR_INVALID_IMAGE
                             : given(std::memcmp(image, "\x50\xed\x55\xba", 4) == 0);
}
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const auto* header = reinterpret_cast<const std::uint64_t*>(module);
  *function = reinterpret_cast<CUfunction>(const_cast<char*>(name));
  return given(std::string_view(reinterpret_cast<const char*>(module), header[1])
                   .find(std::string(".text.") + name) != std::string_view::npos);
}
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned, CUstream, void** arguments, void**) {
  const std::string name = reinterpret_cast<const char*>(function);
  if (blocks == 0 || threads > 1024 || fault("launch")) return CUDA_ERROR_LAUNCH_FAILED;
  if (name == "tensor_core_dots")
    return given(threads == 32 &&
                 stand_in::run_dots(*static_cast<shardiff::TensorCoreDots*>(*arguments), blocks));
  bool valid = false;
  [&]<class... K>(const std::variant<K...>*) {
    (stand_in::run_if_named<K>(name, blocks, *arguments, valid) || ...);
  }(static_cast<shardiff::Kernel*>(nullptr));
  return given(valid);
}

CUresult cuStreamQuery(CUstream) {
  return fault("nccl-hang") || fault("nccl-error") ? CUDA_ERROR_NOT_READY : given(true);
}
CUresult cuEventCreate(CUevent* event, unsigned) {
  return *event = reinterpret_cast<CUevent>(&stand_in::event_times.emplace_back()), given(true);
}
// An event takes 20 microseconds itself.
CUresult cuEventRecord(CUevent event, CUstream) {
  *reinterpret_cast<float*>(event) = stand_in::clock_microseconds += 20;
  return given(true);
}
CUresult cuEventSynchronize(CUevent event) {
  while (stand_in::queued_ending == stand_in::Ending::never)
    std::this_thread::sleep_for(std::chrono::seconds(1));
  return given(event != nullptr);
}
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent stop) {
  *milliseconds = (*reinterpret_cast<float*>(stop) - *reinterpret_cast<float*>(start)) / 1000;
  return given(true);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name, readability-named-parameter)
