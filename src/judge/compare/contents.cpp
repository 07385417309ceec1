#include "contents.hpp"

#include <algorithm>

#include "shardiff/numeric/hash.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {
namespace {

constexpr Index kProbedElements = 1024;
constexpr std::size_t kMostEqualTensors = 3;

}  // namespace

bool same_after_cast(const Tensor& a, const Tensor& b) {
  if (a.dtype() == b.dtype()) return bitwise_equal(a, b);
  if (!is_float(a.dtype()) || !is_float(b.dtype()) || a.shape() != b.shape()) return false;
  const DType dtype = coarser(a.dtype(), b.dtype());
  return bitwise_equal(converted(a, dtype), converted(b, dtype));
}

bool is_uniform(const Tensor& tensor) {
  if (tensor.size() < 2) return true;
  const Tensor flat = tensor.flattened();
  const auto repeats = [&](Index count) {
    return bitwise_equal(slice(flat, 0, {0, count}), slice(flat, 0, {1, count}));
  };
  return repeats(std::min(flat.size() - 1, kProbedElements)) && repeats(flat.size() - 1);
}

ContentIndex::ContentIndex(const TensorMap& tensors, const TensorMap& others) : tensors_(tensors) {
  for (const TensorMap* side : {&tensors, &others}) {
    for (const auto& [name, tensor] : *side) {
      if (is_16_bit(tensor.dtype())) coarsest_ = coarser(coarsest_, tensor.dtype());
    }
  }
}

// From the middle, since an embedding may begin with a row of zeros.
std::pair<Shape, std::string> ContentIndex::key_of(const Tensor& tensor) const {
  const Index count = std::min(tensor.size(), kProbedElements);
  const Tensor probe = slice(tensor.flattened(), 0, {(tensor.size() - count) / 2, count});
  return {tensor.shape(), hash_of(is_float(tensor.dtype()) ? converted(probe, coarsest_) : probe)};
}

auto ContentIndex::with_key_of(const Tensor& tensor) const {
  if (!by_key_) {
    by_key_.emplace();
    for (const auto& [name, each] : tensors_) by_key_->emplace(key_of(each), name);
  }
  return by_key_->equal_range(key_of(tensor));
}

std::vector<std::string> ContentIndex::find(const Tensor& tensor) const {
  std::vector<std::string> names;
  std::size_t tried = 0;
  for (auto [at, end] = with_key_of(tensor);
       at != end && names.size() < kMostEqualTensors && ++tried <= 8 * kMostEqualTensors; ++at) {
    if (same_after_cast(tensors_.at(at->second), tensor)) names.push_back(at->second);
  }
  return names;
}

std::vector<std::string> ContentIndex::find_likely(const Tensor& tensor) const {
  const auto [first, end] = with_key_of(tensor);
  return first != end && std::next(first) == end ? std::vector{first->second} : find(tensor);
}

}  // namespace shardiff
