#pragma once

#include <array>
#include <cmath>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/numeric/views.hpp"

// A result's fp64 value and the ingredients of its noise, computed a tile at a time.
// docs/error-model.md derives them.
namespace shardiff {

inline constexpr double kFp32Unit = 0x1p-24;
inline constexpr double kFp32Subnormal = 0x1p-149;  // the step between subnormal numbers

// Part of a tensor seen as a matrix.
struct Region {
  Range rows;
  Range cols;
  [[nodiscard]] Index size() const { return rows.size * cols.size; }
};

// One entry for each element of a region. All but `value` may be empty, which stands for zeros.
struct Terms {
  std::vector<double> value;
  std::vector<double> squares;  // of a sum's terms
  std::vector<double> span;     // the square of the measured range of its partial sums
  std::vector<double> wide;     // variance from other fp32 arithmetic
  std::vector<double> narrow;  // variance from intermediate casts, over their unit roundoff squared
  std::vector<double> peak;    // the largest intermediate
  std::vector<double> bound;   // the worst-case error of correct code

  // Of a sum: the typical size of its partial sums, and so of any error in it.
  [[nodiscard]] double sum_size(Index i) const {
    return std::sqrt(squares[i] + (value[i] * value[i]));
  }
};
inline constexpr std::array kTermFields{&Terms::value,  &Terms::squares, &Terms::span, &Terms::wide,
                                        &Terms::narrow, &Terms::peak,    &Terms::bound};

// What a reference is asked to take into account.
struct Assumptions {
  DType compute = DType::fp32;           // the type of intermediate casts
  bool measured = false;                 // replay each sum, and do not infer its partial sums
  std::vector<Index> rank_ends{};        // where each rank's terms end
  std::optional<DType> partial_dtype{};  // each rank's partial sum is rounded to this
  // Each rank's running sum is rounded to this type after every `accumulator_step` terms.
  DType accumulator = DType::fp32;
  Index accumulator_step = 0;
  std::vector<Range> without{};        // runs of each sum's terms that are left out
  bool rounded_before_addend = false;  // to `compute`
  std::optional<DType> overflow{};     // intermediates have this type's range; fills `peak`
  bool bound = false;                  // fills `bound`, where one is known
};

using RunningSums = std::vector<std::vector<double>>;  // by end, and then by element

struct Reference {
  Shape shape;
  std::function<Terms(const Region&)> tile;
  Index tile_rows = 1;
  Index tile_cols = 1;
  Index length = 0;               // terms in each sum; 0 if the result is no sum
  bool product = false;           // a GEMM, which tensor cores may compute
  bool integral = false;          // every term is an integer
  bool exact = false;             // nothing is rounded
  bool row_statistic = false;     // a row's elements share one statistic
  Index distinct_statistics = 0;  // among those rows, counted up to kEnoughToAverage
  double shared_roundings = 0;    // roundings of one factor that every element shares
  bool has_addend = false;        // a column's elements share one addend
  double measured_growth = 1;     // of the fp32 sigma under `measured`, besides a replay's
  std::string intermediate{};     // what `peak` measures
  // For a sum: each element's total over its first `end` terms, without any addend, for each of the
  // ascending `ends`. Empty for any other result.
  std::function<RunningSums(const Region&, const std::vector<Index>& ends)> running_sums{};
  double overflowed_size = 0;  // of an intermediate whose overflow changed `value`

  [[nodiscard]] Index cols() const { return shape.empty() ? 1 : shape.back(); }
  [[nodiscard]] Index rows() const { return cols() == 0 ? 0 : element_count(shape) / cols(); }
  // The first rows and columns, with at most about `elements` in all.
  [[nodiscard]] Region corner(Index elements) const;
  [[nodiscard]] Region everything() const { return {{0, rows()}, {0, cols()}}; }
};

// A part of `within` that holds about `elements`, is as square as it can be, and lies as near to
// row and column as it can.
[[nodiscard]] Region window_in(const Region& within, Index row, Index col, Index elements);

// A reference whose tiles are whole rows where they fit the cache.
[[nodiscard]] Reference rowwise_reference(Shape shape, std::function<Terms(const Region&)> tile);

[[nodiscard]] Tensor part_of(const Tensor& matrix, const Region& part);
[[nodiscard]] std::vector<double> read_region(const Tensor& tensor, const Region& region);

[[nodiscard]] Reference sliced(const Reference& reference, int dim, Range range);
[[nodiscard]] Reference scaled(const Reference& reference, double factor);
// With `factor` times the other's value added, and the first one's noise.
[[nodiscard]] Reference shifted(const Reference& reference, const Reference& other, double factor);

// A small region that holds the element `at`, and that the reference can compute alone.
[[nodiscard]] Region probe_around(Index at, const Reference& reference);

// A result may be saved as [batch, tokens, n] and its operand as [batch * tokens, n], or the
// reverse. This gives the reference the result's dimensions. Rows and columns stay as they are.
[[nodiscard]] Reference in_shape_of(Reference reference, const Shape& saved);

}  // namespace shardiff
