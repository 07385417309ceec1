#include "shardiff/numeric/tensor.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <numeric>

#include "shardiff/numeric/buffer.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/parallel.hpp"

namespace shardiff {
namespace {

constexpr Index kStackRun = 2048;

template <class Real>
void read_widened(const Tensor& tensor, Index begin, Index count, Real* out) {
  if (tensor.data()) {
    widen(tensor.dtype(), tensor.data().get() + (begin * bytes_of(tensor.dtype())), count, out);
    return;
  }
  std::array<std::byte, kStackRun * sizeof(double)> stored;
  for (Index done = 0; done < count; done += kStackRun) {
    const Index run = std::min(kStackRun, count - done);
    tensor.copy(begin + done, run, stored.data());
    widen(tensor.dtype(), stored.data(), run, out + done);
  }
}

}  // namespace

Index element_count(const Shape& shape) {
  if (shape.size() > kMaxDimensions) {
    throw InputError("a tensor has {} dimensions; the limit is {}", shape.size(), kMaxDimensions);
  }
  constexpr Index kMostElements = Index{1} << 56;
  Index count = 1;  // of the non-zero extents, so that no partial product can overflow either
  for (const Index extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(count, std::max<Index>(extent, 1), &count) ||
        count > kMostElements) {
      throw InputError("no tensor can have the shape {}", shape_text(shape));
    }
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : count;
}

Shape unravel(Index flat, const Shape& shape) {
  Shape index(shape.size());
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    index[dim] = flat % shape[dim];
    flat /= shape[dim];
  }
  return index;
}

std::string shape_text(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

Tensor::Tensor(DType dtype, Shape shape, std::shared_ptr<const std::byte> data)
    : dtype_(dtype),
      shape_(std::move(shape)),
      size_(element_count(shape_)),
      data_(std::move(data)) {}

Tensor::Tensor(DType dtype, Shape shape, Reader reader)
    : dtype_(dtype),
      shape_(std::move(shape)),
      size_(element_count(shape_)),
      reader_(std::make_shared<const Reader>(std::move(reader))) {}

Tensor Tensor::generate(DType dtype, Shape shape, const Generator& generator) {
  const Index size = element_count(shape);
  const TensorBuilder builder(dtype, std::move(shape));
  parallel_runs(size, 4 * kGrain, [&](Index begin, Index count) {
    std::array<float, kStackRun> values;
    for (Index at = begin; at < begin + count; at += kStackRun) {
      const Index run = std::min(kStackRun, begin + count - at);
      generator(at, run, values.data());
      builder.write(at, run, values.data());
    }
  });
  return builder.finish();
}

Tensor Tensor::from(DType dtype, Shape shape, const std::vector<float>& values) {
  if (element_count(shape) != std::ssize(values))
    throw std::logic_error("values do not fill the shape");
  return generate(dtype, std::move(shape), [&](Index begin, Index count, float* out) {
    std::copy_n(values.begin() + begin, count, out);
  });
}

Index Tensor::rows() const {
  if (shape_.empty()) return 1;
  return std::accumulate(shape_.begin(), shape_.end() - 1, Index{1}, std::multiplies{});
}

const std::byte* Tensor::bytes(Index begin, Index count, std::vector<std::byte>& scratch) const {
  if (data_) return data_.get() + (begin * bytes_of(dtype_));
  scratch.resize(static_cast<std::size_t>(count * bytes_of(dtype_)));
  copy(begin, count, scratch.data());
  return scratch.data();
}

void Tensor::copy(Index begin, Index count, std::byte* out) const {
  if (count == 0) return;
  if (data_) {
    const Index width = bytes_of(dtype_);
    std::memcpy(out, data_.get() + (begin * width), static_cast<std::size_t>(count * width));
  } else {
    (*reader_)(begin, count, out);
  }
}

void Tensor::read(Index begin, Index count, float* out) const {
  read_widened(*this, begin, count, out);
}

void Tensor::read(Index begin, Index count, double* out) const {
  read_widened(*this, begin, count, out);
}

double Tensor::at(Index flat) const {
  double value = 0;
  read(flat, 1, &value);
  return value;
}

std::vector<float> Tensor::floats() const {
  std::vector<float> values(static_cast<std::size_t>(size_));
  read(0, size_, values.data());
  return values;
}

Tensor Tensor::reshaped(Shape shape) const {
  if (element_count(shape) != size_) throw std::logic_error("a reshape changed the element count");
  Tensor result = *this;
  result.shape_ = std::move(shape);
  return result;
}

Tensor Tensor::in_memory() const {
  if (data_) return *this;
  const TensorBuilder builder(dtype_, shape_);
  parallel_runs(size_, 4 * kGrain, [&](Index begin, Index count) {
    copy(begin, count, builder.data() + (begin * bytes_of(dtype_)));
  });
  return builder.finish();
}

TensorBuilder::TensorBuilder(DType dtype, Shape shape)
    : dtype_(dtype),
      shape_(std::move(shape)),
      data_(allocate_bytes(element_count(shape_) * bytes_of(dtype))) {}

void TensorBuilder::write(Index begin, Index count, const float* values) const {
  std::byte* out = data_.get() + (begin * bytes_of(dtype_));
  narrow(dtype_, values, count, out);
  if (dtype_ == DType::tf32) round_all(dtype_, reinterpret_cast<float*>(out), count);
}

bool bitwise_equal(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype() || a.shape() != b.shape()) return false;
  if (a.data() && a.data() == b.data()) return true;
  std::atomic<bool> equal = true;
  parallel_runs(a.size(), 4 * kGrain, [&](Index begin, Index count) {
    std::vector<std::byte> scratch_a;
    std::vector<std::byte> scratch_b;
    const auto length = static_cast<std::size_t>(count * bytes_of(a.dtype()));
    if (equal && std::memcmp(a.bytes(begin, count, scratch_a), b.bytes(begin, count, scratch_b),
                             length) != 0) {
      equal = false;
    }
  });
  return equal;
}

}  // namespace shardiff
