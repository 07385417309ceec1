#include "difference_map.hpp"

#include <algorithm>
#include <cmath>

#include "shardiff/mesh/join.hpp"

namespace shardiff {

DifferenceMap map_difference(const Tensor& expected, const Joined& actual) {
  constexpr Index kRows = 16;
  constexpr Index kCols = 48;
  constexpr Index kRowsRead = 64;  // of each cell, which bounds the work on a large tensor
  const Index rows = expected.rows();
  const Index cols = expected.cols();
  DifferenceMap map{.rows = std::min(rows, kRows), .cols = std::min(cols, kCols)};
  for (Index i = 0; i < map.rows; ++i) {
    const Range band{i * rows / map.rows, ((i + 1) * rows / map.rows) - (i * rows / map.rows)};
    for (Index j = 0; j < map.cols; ++j) {
      const Range stretch{
          j * cols / map.cols,
          std::min<Index>(((j + 1) * cols / map.cols) - (j * cols / map.cols), 4096)};
      const Region cell{{band.begin, std::min(band.size, kRowsRead)}, stretch};
      const auto e = read_region(expected, cell);
      const auto a = read_region(actual.tensor(), cell);
      double sum = 0;
      for (std::size_t at = 0; at < e.size(); ++at)
        sum += e[at] == a[at] ? 0 : (a[at] - e[at]) * (a[at] - e[at]);
      map.rms.push_back(std::sqrt(sum / static_cast<double>(e.size())));
    }
  }
  const bool by_cols = actual.placement.dim + 1 == expected.dimensions();
  for (const auto& piece : actual.chunks) {
    if (!actual.is(Placement::Kind::shard) || actual.range_of(piece).begin == 0 ||
        (!by_cols && actual.placement.dim > 0))
      continue;
    (by_cols ? map.col_cuts : map.row_cuts)
        .push_back(actual.range_of(piece).begin * (by_cols ? 1 : rows / expected.extent(0)));
  }
  return map;
}

}  // namespace shardiff
