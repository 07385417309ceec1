#pragma once

#include <map>
#include <optional>

#include "shardiff/numeric/tensor.hpp"

// Finding a tensor among others by its values, even after a cast.
namespace shardiff {

// Whether the two have the same values once the wider is rounded to the other's dtype.
[[nodiscard]] bool same_after_cast(const Tensor& a, const Tensor& b);

// A norm's first gain, say, which equals any other and so proves nothing.
[[nodiscard]] bool is_uniform(const Tensor& tensor);

class ContentIndex {
 public:
  // `others` are the tensors that will be looked for, whose dtypes say how much rounding to expect.
  ContentIndex(const TensorMap& tensors, const TensorMap& others);

  // The first few names, in order, of the tensors that are the same after a cast.
  [[nodiscard]] std::vector<std::string> find(const Tensor& tensor) const;

  // The same, but a tensor whose shape and sample no other has is not read any further.
  [[nodiscard]] std::vector<std::string> find_likely(const Tensor& tensor) const;

 private:
  [[nodiscard]] auto with_key_of(const Tensor& tensor) const;
  [[nodiscard]] std::pair<Shape, std::string> key_of(const Tensor& tensor) const;

  const TensorMap& tensors_;
  DType coarsest_ = DType::fp32;
  mutable std::optional<std::multimap<std::pair<Shape, std::string>, std::string>> by_key_;
};

}  // namespace shardiff
