#include "shardiff/numeric/views.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/rounding.hpp"

namespace shardiff {
namespace {

constexpr Index kViewRun = 2048;

// A tensor whose values are computed, a short run at a time.
Tensor computed(DType dtype, Shape shape, Tensor::Generator generator) {
  const DType stored = storage_of(dtype);
  return {stored, std::move(shape),
          [=, generator = std::move(generator)](Index begin, Index count, std::byte* out) {
            std::array<float, kViewRun> values;
            for (Index done = 0; done < count; done += kViewRun) {
              const Index run = std::min(kViewRun, count - done);
              generator(begin + done, run, values.data());
              if (dtype != stored) round_all(dtype, values.data(), run);
              narrow(stored, values.data(), run, out + (done * bytes_of(stored)));
            }
          }};
}

Tensor window(const Tensor& tensor, Index first, Shape shape) {
  if (tensor.data()) {
    const std::byte* start = tensor.data().get() + (first * bytes_of(tensor.dtype()));
    return {tensor.dtype(), std::move(shape),
            std::shared_ptr<const std::byte>(tensor.data(), start)};
  }
  return {tensor.dtype(), std::move(shape), [=](Index begin, Index count, std::byte* out) {
            tensor.copy(first + begin, count, out);
          }};
}

void require_inside(const Tensor& storage, const Shape& shape, const Shape& strides, Index offset) {
  Index last = offset;
  bool valid = offset >= 0;
  for (std::size_t dim = 0; valid && dim < shape.size(); ++dim) {
    Index reach = 0;
    valid = strides[dim] >= 0 && !__builtin_mul_overflow(shape[dim] - 1, strides[dim], &reach) &&
            !__builtin_add_overflow(last, reach, &last);
  }
  if (!valid || last >= storage.size()) {
    throw InputError(
        "a view of shape {} and strides {} at offset {} leaves its storage of {} elements",
        shape_text(shape), shape_text(strides), offset, storage.size());
  }
}

}  // namespace

Range chunk(Index extent, Index parts, Index part) {
  const Index step = ceil_div(extent, parts);
  const Index begin = std::min(part * step, extent);
  return {begin, std::min(step, extent - begin)};
}

std::vector<Range> chunks(Index extent, Index parts) {
  std::vector<Range> ranges;
  ranges.reserve(static_cast<std::size_t>(parts));
  for (Index part = 0; part < parts; ++part) ranges.push_back(chunk(extent, parts, part));
  return ranges;
}

Index stride_of(const Shape& shape, int dim) {
  return std::accumulate(shape.begin() + dim + 1, shape.end(), Index{1}, std::multiplies{});
}

Tensor slice(const Tensor& tensor, int dim, Range range) {
  if (range.size == tensor.extent(dim)) return tensor;
  Shape shape = tensor.shape();
  shape[static_cast<std::size_t>(dim)] = range.size;
  const Index inner = stride_of(shape, dim);
  const Index kept = range.size * inner;
  const Index whole = tensor.extent(dim) * inner;
  if (whole == tensor.size()) return window(tensor, range.begin * inner, shape);
  const Index width = bytes_of(tensor.dtype());
  return {tensor.dtype(), shape, [=](Index begin, Index count, std::byte* out) {
            for (Index at = begin; at < begin + count;) {
              const Index run = std::min(kept - (at % kept), begin + count - at);
              tensor.copy((at / kept * whole) + (range.begin * inner) + (at % kept), run,
                          out + ((at - begin) * width));
              at += run;
            }
          }};
}

Tensor concatenate(const std::vector<Tensor>& parts, int dim) {
  if (parts.size() == 1) return parts.front();
  Shape shape = parts.front().shape();
  const Index inner = stride_of(shape, dim);
  Index extent = 0;
  std::vector<Index> starts{0};  // of each part within one step of the outer dimensions
  for (const auto& part : parts) {
    extent += part.extent(dim);
    starts.push_back(extent * inner);
  }
  shape[static_cast<std::size_t>(dim)] = extent;
  const Index width = bytes_of(parts.front().dtype());
  return {parts.front().dtype(), shape, [=](Index begin, Index count, std::byte* out) {
            for (Index at = begin; at < begin + count;) {
              const Index within = at % starts.back();
              const auto next = std::ranges::upper_bound(starts, within);
              const Index start = *(next - 1);
              const Index run = std::min(*next - within, begin + count - at);
              const Tensor& part = parts[static_cast<std::size_t>(next - starts.begin() - 1)];
              part.copy((at / starts.back() * (*next - start)) + within - start, run,
                        out + ((at - begin) * width));
              at += run;
            }
          }};
}

Tensor strided(const Tensor& storage, Shape shape, const Shape& strides, Index offset) {
  if (shape.size() != strides.size()) {
    throw InputError("a view has shape {} but strides {}", shape_text(shape), shape_text(strides));
  }
  if (element_count(shape) == 0) return filled(storage.dtype(), std::move(shape), 0);
  require_inside(storage, shape, strides, offset);
  bool row_major = true;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    row_major =
        row_major && (shape[dim] == 1 || strides[dim] == stride_of(shape, static_cast<int>(dim)));
  }
  if (row_major) return window(storage, offset, std::move(shape));
  const Index width = bytes_of(storage.dtype());
  return {storage.dtype(), shape, [=](Index begin, Index count, std::byte* out) {
            for (Index at = begin; at < begin + count;) {
              const Shape index = unravel(at, shape);
              const Index first =
                  std::inner_product(index.begin(), index.end(), strides.begin(), offset);
              const Index run = std::min(shape.back() - index.back(), begin + count - at);
              const Index together = strides.back() == 1 ? run : 1;
              for (Index i = 0; i < run; i += together) {
                storage.copy(first + (i * strides.back()), together,
                             out + ((at - begin + i) * width));
              }
              at += run;
            }
          }};
}

Tensor transposed(const Tensor& matrix) {
  return strided(matrix.flattened(), {matrix.cols(), matrix.rows()}, {1, matrix.cols()}, 0);
}

Tensor byte_swapped(const Tensor& tensor) {
  const Index width = bytes_of(tensor.dtype());
  return {tensor.dtype(), tensor.shape(), [=](Index begin, Index count, std::byte* out) {
            tensor.copy(begin, count, out);
            for (Index i = 0; i < count; ++i)
              std::reverse(out + (i * width), out + ((i + 1) * width));
          }};
}

Tensor filled(DType dtype, Shape shape, float value) {
  return computed(dtype, std::move(shape),
                  [=](Index, Index count, float* out) { std::fill_n(out, count, value); });
}

Tensor mapped(const Tensor& tensor, DType dtype, std::function<void(float*, Index)> change) {
  return computed(dtype, tensor.shape(),
                  [tensor, change = std::move(change)](Index begin, Index count, float* out) {
                    tensor.read(begin, count, out);
                    change(out, count);
                  });
}

Tensor converted(const Tensor& tensor, DType dtype) {
  return tensor.dtype() == dtype ? tensor : mapped(tensor, dtype, [](float*, Index) {});
}

Tensor scaled(const Tensor& tensor, float factor, DType dtype) {
  return mapped(tensor, dtype, [=](float* values, Index count) {
    for (Index i = 0; i < count; ++i) values[i] *= factor;
  });
}

Tensor after_cast(const Tensor& tensor, Cast cast) {
  return mapped(tensor, DType::fp32,
                [=](float* values, Index count) { cast_all(cast, values, count); });
}

Tensor summed(const std::vector<Tensor>& parts, DType dtype) {
  const auto add_up = [=](Index begin, Index count, double* total) {
    std::array<double, kViewRun> term;
    parts.front().read(begin, count, total);
    for (std::size_t part = 1; part < parts.size(); ++part) {
      parts[part].read(begin, count, term.data());
      std::transform(total, total + count, term.begin(), total, std::plus{});
    }
  };
  if (dtype != DType::fp64) {
    return computed(dtype, parts.front().shape(), [=](Index begin, Index count, float* out) {
      std::array<double, kViewRun> total;
      add_up(begin, count, total.data());
      std::transform(total.begin(), total.begin() + count, out,
                     [](double v) { return static_cast<float>(v); });
    });
  }
  return {dtype, parts.front().shape(), [=](Index begin, Index count, std::byte* out) {
            std::array<double, kViewRun> total;
            for (Index done = 0; done < count; done += kViewRun) {
              const Index run = std::min(kViewRun, count - done);
              add_up(begin + done, run, total.data());
              std::memcpy(out + (done * bytes_of(dtype)), total.data(),
                          static_cast<std::size_t>(run) * sizeof(double));
            }
          }};
}

Tensor first_elements(const Tensor& tensor, Index most) {
  return slice(tensor.flattened(), 0, {0, std::min(tensor.size(), most)});
}

bool holds_only(DType dtype, const Tensor& tensor) {
  const auto rounded = [dtype](float* values, Index count) {
    for (Index i = 0; i < count; ++i)
      values[i] = std::isnan(values[i]) ? values[i] : round_to(values[i], dtype);
  };
  return bitwise_equal(converted(tensor, DType::fp32), mapped(tensor, DType::fp32, rounded));
}

bool is_blank(const Tensor& tensor) {
  return bitwise_equal(tensor, filled(tensor.dtype(), tensor.shape(), 0));
}

}  // namespace shardiff
