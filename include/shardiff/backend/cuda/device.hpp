#pragma once

#include <functional>
#include <memory>

#include "shardiff/backend/backend.hpp"
#include "shardiff/backend/cuda/libraries.hpp"

// One GPU through the driver API. All work goes to the default stream, so it runs in order.
namespace shardiff {

class DeviceMemory {
 public:
  DeviceMemory() = default;
  explicit DeviceMemory(Index size);
  explicit DeviceMemory(const Tensor& tensor);

  [[nodiscard]] void* at(Index offset = 0) const {
    return static_cast<std::byte*>(pointer_.get()) + offset;
  }
  [[nodiscard]] Index size() const { return size_; }
  void upload(const void* source, Range bytes) const;
  void download(void* target, Range bytes) const;
  void fill(unsigned char byte) const;
  [[nodiscard]] Tensor tensor(DType dtype, const Shape& shape, Index offset = 0) const;

 private:
  std::shared_ptr<void> pointer_;
  Index size_ = 0;
};

class Device {
 public:
  // Each GPU is opened once and kept. It is made current on the calling thread.
  static Device& open(Index ordinal);

  void make_current() const;
  [[nodiscard]] Environment environment() const;
  [[nodiscard]] int major() const {
    return attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  }
  [[nodiscard]] int sm_count() const { return attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT); }

  // `arguments` is the kernel's one parameter, a struct whose pointers are the device's.
  void launch(const char* kernel, Index blocks, unsigned threads, void* arguments);
  // The same for a kernel whose spans are the host's: they are copied there and back.
  void launch_with_copies(const Kernel& kernel);
  // Throws BackendError if a kernel has faulted. Every later call in this process then fails too.
  void wait_for_work() const;
  [[nodiscard]] double microseconds_for(const std::function<void()>& work) const;

 private:
  explicit Device(Index ordinal);
  [[nodiscard]] int attribute(CUdevice_attribute which) const;

  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  CUmodule module_ = nullptr;
  CUevent start_ = nullptr;
  CUevent stop_ = nullptr;
};

}  // namespace shardiff
