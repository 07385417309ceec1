#include "shardiff/backend/cuda/device.hpp"

#include <array>
#include <map>

#include "shardiff/backend/cuda/cuda_backend.hpp"
#include "shardiff/numeric/error.hpp"

// kernels.cu, compiled by nvcc and embedded by the build.
extern "C" const unsigned char shardiff_kernels[];

namespace shardiff {
namespace {

CUdeviceptr device_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

}  // namespace

DeviceMemory::DeviceMemory(Index size) : size_(size) {
  if (size == 0) return;
  CUdeviceptr address = 0;
  driver().check(driver().cuMemAlloc(&address, static_cast<std::size_t>(size)),
                 fmt::format("allocate {}", byte_size(static_cast<double>(size))));
  pointer_ = {std::bit_cast<void*>(address),
              [release = driver().cuMemFree](void* pointer) { release(device_address(pointer)); }};
}

DeviceMemory::DeviceMemory(const Tensor& tensor) : DeviceMemory(tensor.byte_count()) {
  upload(tensor.in_memory().data().get(), {0, size_});
}

void DeviceMemory::upload(const void* source, Range bytes) const {
  if (bytes.size > 0)
    driver().check(driver().cuMemcpyHtoD(device_address(at(bytes.begin)), source,
                                         static_cast<std::size_t>(bytes.size)),
                   "copy to the GPU");
}

void DeviceMemory::download(void* target, Range bytes) const {
  if (bytes.size > 0)
    driver().check(driver().cuMemcpyDtoH(target, device_address(at(bytes.begin)),
                                         static_cast<std::size_t>(bytes.size)),
                   "finish a kernel and copy its result");
}

void DeviceMemory::fill(unsigned char byte) const {
  driver().check(driver().cuMemsetD8(device_address(at()), byte, static_cast<std::size_t>(size_)),
                 "fill memory");
}

Tensor DeviceMemory::tensor(DType dtype, const Shape& shape, Index offset) const {
  const TensorBuilder builder(dtype, shape);
  download(builder.data(), {offset, element_count(shape) * bytes_of(dtype)});
  return builder.finish();
}

Index gpu_count() {
  int count = 0;
  driver().check(driver().cuInit(0), "start");
  driver().check(driver().cuDeviceGetCount(&count), "count the GPUs");
  if (count == 0) throw BackendError("CUDA sees no GPU. Check CUDA_VISIBLE_DEVICES");
  return count;
}

Device::Device(Index ordinal) {
  const Driver& cu = driver();
  if (ordinal >= gpu_count())
    throw BackendError("there is no --device {}: CUDA sees {}", ordinal,
                       counted(gpu_count(), "GPU"));
  cu.check(cu.cuDeviceGet(&device_, static_cast<int>(ordinal)), "open the GPU");
  // The primary context is the one that cuBLAS and NCCL use.
  cu.check(cu.cuDevicePrimaryCtxRetain(&context_, device_), "make a context");
  make_current();
  cu.check(cu.cuEventCreate(&start_, CU_EVENT_DEFAULT), "make an event");
  cu.check(cu.cuEventCreate(&stop_, CU_EVENT_DEFAULT), "make an event");
}

Device& Device::open(Index ordinal) {
  static std::map<Index, Device> opened;
  if (!opened.contains(ordinal)) opened.emplace(ordinal, Device(ordinal));
  opened.at(ordinal).make_current();
  return opened.at(ordinal);
}

void Device::make_current() const {
  driver().check(driver().cuCtxSetCurrent(context_), "select the GPU");
}

int Device::attribute(CUdevice_attribute which) const {
  int value = 0;
  driver().check(driver().cuDeviceGetAttribute(&value, which, device_), "describe the GPU");
  return value;
}

Environment Device::environment() const {
  std::array<char, 256> name{};
  int version = 0;
  driver().check(driver().cuDeviceGetName(name.data(), name.size(), device_), "name the GPU");
  driver().check(driver().cuDriverGetVersion(&version), "give its version");
  return {{"device", name.data()},
          {"compute_capability",
           fmt::format("{}.{}", major(), attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR))},
          {"sm_count", std::to_string(sm_count())},
          {"cuda_driver", fmt::format("{}.{}", version / 1000, version % 1000 / 10)}};
}

void Device::launch(const char* kernel, Index blocks, unsigned threads, void* arguments) {
  const Driver& cu = driver();
  if (module_ == nullptr)
    cu.check(cu.cuModuleLoadData(&module_, shardiff_kernels),
             fmt::format("load kernels built with CUDA {} (an older driver needs an older build)",
                         CUDA_VERSION / 1000));
  CUfunction function = nullptr;
  cu.check(cu.cuModuleGetFunction(&function, module_, kernel),
           fmt::format("find the kernel {}", kernel));
  if (blocks == 0) return;
  cu.check(cu.cuLaunchKernel(function, static_cast<unsigned>(blocks), 1, 1, threads, 1, 1, 0,
                             nullptr, &arguments, nullptr),
           fmt::format("launch {}", kernel));
}

void Device::launch_with_copies(const Kernel& kernel) {
  std::visit(
      [&](auto relocated) {
        std::vector<std::pair<DeviceMemory, void*>> copies;  // with where a result goes back to
        relocated.spans([&]<class T>(Span<T>& span) {
          const DeviceMemory memory(span.size * Index{sizeof(T)});
          memory.upload(span.data, {0, memory.size()});
          copies.emplace_back(memory, nullptr);
          if constexpr (!std::is_const_v<T>) copies.back().second = span.data;
          span.data = static_cast<T*>(memory.at());
        });
        launch(relocated.kName, relocated.blocks(), kNormLanes, &relocated);
        for (const auto& [memory, target] : copies) {
          if (target != nullptr) memory.download(target, {0, memory.size()});
        }
      },
      kernel);
}

void Device::wait_for_work() const {
  driver().check(driver().cuEventRecord(stop_, nullptr), "finish a GEMM");
  driver().check(driver().cuEventSynchronize(stop_), "finish a GEMM");
}

double Device::microseconds_for(const std::function<void()>& work) const {
  const Driver& cu = driver();
  cu.check(cu.cuEventRecord(start_, nullptr), "start a timer");
  work();
  wait_for_work();
  float milliseconds = 0;
  cu.check(cu.elapsed_time(&milliseconds, start_, stop_), "read a timer");
  return 1000.0 * milliseconds;
}

}  // namespace shardiff
