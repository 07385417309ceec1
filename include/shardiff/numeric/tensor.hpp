#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "shardiff/numeric/convert.hpp"
#include "shardiff/numeric/dtype.hpp"

namespace shardiff {

using Shape = std::vector<Index>;
inline constexpr std::size_t kMaxDimensions = 16;

// Refuses negative sizes, too many dimensions, and counts whose bytes would overflow.
[[nodiscard]] Index element_count(const Shape& shape);
[[nodiscard]] Shape unravel(Index flat, const Shape& shape);
[[nodiscard]] std::string shape_text(const Shape& shape);

// An immutable row-major tensor, cheap to copy. Its elements either lie in memory or are produced
// on demand, so that slices, joined shards and strided files are read without being copied whole.
class Tensor {
 public:
  using Reader = std::function<void(Index begin, Index count, std::byte* out)>;
  using Generator = std::function<void(Index begin, Index count, float* out)>;

  Tensor() = default;
  Tensor(DType dtype, Shape shape, std::shared_ptr<const std::byte> data);
  Tensor(DType dtype, Shape shape, Reader reader);

  // Fills a new tensor in parallel, rounding the generator's values to `dtype`.
  [[nodiscard]] static Tensor generate(DType dtype, Shape shape, const Generator& generator);
  [[nodiscard]] static Tensor from(DType dtype, Shape shape, const std::vector<float>& values);

  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] Index size() const { return size_; }
  [[nodiscard]] Index byte_count() const { return size_ * bytes_of(dtype_); }
  [[nodiscard]] int dimensions() const { return static_cast<int>(shape_.size()); }
  [[nodiscard]] Index extent(int dim) const { return shape_[static_cast<std::size_t>(dim)]; }
  // As a matrix: the last dimension by all the others.
  [[nodiscard]] Index rows() const;
  [[nodiscard]] Index cols() const { return shape_.empty() ? 1 : shape_.back(); }

  // Null unless the elements lie in memory.
  [[nodiscard]] const std::shared_ptr<const std::byte>& data() const { return data_; }
  // Points at stored elements, in place if it can and otherwise in `scratch`.
  [[nodiscard]] const std::byte* bytes(Index begin, Index count,
                                       std::vector<std::byte>& scratch) const;
  void copy(Index begin, Index count, std::byte* out) const;
  void read(Index begin, Index count, float* out) const;
  void read(Index begin, Index count, double* out) const;
  [[nodiscard]] double at(Index flat) const;
  [[nodiscard]] std::vector<float> floats() const;

  [[nodiscard]] Tensor reshaped(Shape shape) const;
  [[nodiscard]] Tensor as_matrix() const { return reshaped({rows(), cols()}); }
  [[nodiscard]] Tensor flattened() const { return reshaped({size_}); }
  [[nodiscard]] Tensor in_memory() const;

 private:
  DType dtype_ = DType::fp32;
  Shape shape_{0};
  Index size_ = 0;
  std::shared_ptr<const std::byte> data_;
  std::shared_ptr<const Reader> reader_;
};

using TensorMap = std::map<std::string, Tensor>;

// A tensor under construction. Different threads may write different elements.
class TensorBuilder {
 public:
  TensorBuilder(DType dtype, Shape shape);
  void write(Index begin, Index count, const float* values) const;
  [[nodiscard]] std::byte* data() const { return data_.get(); }
  [[nodiscard]] Tensor finish() const { return {storage_of(dtype_), shape_, data_}; }

 private:
  DType dtype_;
  Shape shape_;
  std::shared_ptr<std::byte> data_;
};

[[nodiscard]] bool bitwise_equal(const Tensor& a, const Tensor& b);

}  // namespace shardiff
