#include "shardiff/judge/reference.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "shardiff/numeric/parallel.hpp"

namespace shardiff {

Region Reference::corner(Index elements) const {
  const Index width = std::min(cols(), elements);
  return {{0, std::min(rows(), ceil_div(elements, std::max<Index>(width, 1)))}, {0, width}};
}

Region window_in(const Region& within, Index row, Index col, Index elements) {
  const auto side = static_cast<Index>(std::sqrt(static_cast<double>(elements)));
  const Index width =
      std::min(within.cols.size, elements / std::clamp<Index>(within.rows.size, 1, side));
  const Index height = std::min(within.rows.size, elements / std::max<Index>(width, 1));
  const auto around = [](Range range, Index centre, Index size) {
    return Range{std::clamp(centre - (size / 2), range.begin, range.end() - size), size};
  };
  return {around(within.rows, row, height), around(within.cols, col, width)};
}

Reference rowwise_reference(Shape shape, std::function<Terms(const Region&)> tile) {
  Reference reference{std::move(shape), std::move(tile)};
  reference.tile_cols = std::clamp<Index>(reference.cols(), 1, kGrain / 2);
  reference.tile_rows = kGrain / 2 / reference.tile_cols;
  return reference;
}

std::vector<double> read_region(const Tensor& tensor, const Region& region) {
  std::vector<double> values(region.size());
  if (region.cols.size == tensor.cols()) {
    tensor.read(region.rows.begin * tensor.cols(), region.size(), values.data());
    return values;
  }
  for (Index i = 0; i < region.rows.size; ++i) {
    tensor.read(((region.rows.begin + i) * tensor.cols()) + region.cols.begin, region.cols.size,
                values.data() + (i * region.cols.size));
  }
  return values;
}

Region probe_around(Index at, const Reference& reference) {
  constexpr Index kWidth = 128;
  const Index col = at % reference.cols() / kWidth * kWidth;
  return {{at / reference.cols(), 1}, {col, std::min(kWidth, reference.cols() - col)}};
}

Reference in_shape_of(Reference reference, const Shape& saved) {
  const bool are_matrices = reference.shape.size() > 1 && saved.size() > 1;
  if (are_matrices && saved.back() == reference.cols()) reference.shape = saved;
  return reference;
}

Reference sliced(const Reference& reference, int dim, Range range) {
  Reference result = reference;
  result.shape[dim] = range.size;
  result.running_sums = nullptr;
  if (dim + 1 == std::ssize(reference.shape)) {
    result.tile = [=](Region region) {
      region.cols.begin += range.begin;
      return reference.tile(region);
    };
    return result;
  }
  const Index step = stride_of(reference.shape, dim) / reference.cols();
  const Index kept = range.size * step;
  const Index whole = reference.shape[dim] * step;
  result.tile = [=](const Region& region) {
    Terms terms;
    for (Index row = region.rows.begin; row < region.rows.end();) {
      const Index run = std::min(kept - (row % kept), region.rows.end() - row);
      const Terms part = reference.tile(
          {{(row / kept * whole) + (range.begin * step) + (row % kept), run}, region.cols});
      for (const auto field : kTermFields)
        (terms.*field).insert((terms.*field).end(), (part.*field).begin(), (part.*field).end());
      row += run;
    }
    return terms;
  };
  return result;
}

Reference scaled(const Reference& reference, double factor) {
  Reference result = reference;
  result.integral = result.exact = false;
  if (reference.running_sums) {
    result.running_sums = [=](const Region& region, const std::vector<Index>& ends) {
      RunningSums sums = reference.running_sums(region, ends);
      for (double& sum : sums | std::views::join) sum *= factor;
      return sums;
    };
  }
  result.tile = [=](const Region& region) {
    Terms terms = reference.tile(region);
    for (double& value : terms.value) value *= factor;
    for (const auto field : {&Terms::squares, &Terms::span, &Terms::wide, &Terms::narrow}) {
      for (double& variance : terms.*field) variance *= factor * factor;
    }
    for (double& bound : terms.bound) bound *= std::abs(factor);
    return terms;
  };
  return result;
}

Reference shifted(const Reference& reference, const Reference& other, double factor) {
  Reference result = reference;
  result.tile = [=](const Region& region) {
    Terms terms = reference.tile(region);
    const Terms shift = other.tile(region);
    for (Index i = 0; i < region.size(); ++i) terms.value[i] += factor * shift.value[i];
    return terms;
  };
  return result;
}

Tensor part_of(const Tensor& matrix, const Region& part) {
  return slice(slice(matrix, 0, part.rows), 1, part.cols);
}

}  // namespace shardiff
