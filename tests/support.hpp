#pragma once

#if __has_include(<catch2/catch_test_macros.hpp>)
#include <catch2/catch_test_macros.hpp>
#else
#include <catch2/catch.hpp>
#endif

#include <cmath>
#include <functional>
#include <string>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/random.hpp"
#include "shardiff/numeric/views.hpp"

namespace shardiff {

using Floats = std::vector<float>;

inline Tensor fp32(Shape shape, const Floats& values) {
  return Tensor::from(DType::fp32, std::move(shape), values);
}

inline Tensor normal(DType dtype, Shape shape, const std::string& name, float deviation = 1,
                     float mean = 0) {
  const RandomStream stream(1, name);
  return Tensor::generate(dtype, std::move(shape), [&](Index begin, Index count, float* out) {
    stream.normal(begin, count, out);
    for (Index i = 0; i < count; ++i) out[i] = (out[i] * deviation) + mean;
  });
}

inline Tensor by_position(DType dtype, Shape shape, const std::function<float(Index)>& value) {
  return Tensor::generate(dtype, std::move(shape), [&](Index begin, Index count, float* out) {
    for (Index i = 0; i < count; ++i) out[i] = value(begin + i);
  });
}

// Whether `action` is refused with a message that holds `words`.
inline bool refuses(const std::function<void()>& action, const std::string& words) {
  try {
    action();
  } catch (const Error& error) {
    UNSCOPED_INFO(error.what());
    return std::string(error.what()).find(words) != std::string::npos;
  }
  return false;
}

// Draws sizes and choices for property tests.
class Dice {
 public:
  explicit Dice(const std::string& name) : stream_(7, name) {}
  Index between(Index least, Index most) {
    return least + stream_.below(most - least + 1, position_++);
  }
  template <class T>
  T one_of(std::initializer_list<T> choices) {
    return choices.begin()[between(0, static_cast<Index>(choices.size()) - 1)];
  }

 private:
  RandomStream stream_;
  Index position_ = 0;
};

}  // namespace shardiff
