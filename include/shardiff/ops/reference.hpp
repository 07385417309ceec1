#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/numeric/views.hpp"

// A result's fp64 value and the ingredients of its noise, computed a tile at a time.
// docs/error-model.md derives them.
namespace shardiff {

inline constexpr double kFp32Unit = 0x1p-24;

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
};
inline constexpr std::array kTermFields{&Terms::value,  &Terms::squares, &Terms::span, &Terms::wide,
                                        &Terms::narrow, &Terms::peak,    &Terms::bound};

// Where a correct norm may round besides its result.
enum class ExtraCast : std::uint8_t { none, normalised, statistic };

enum class VarianceForm : std::uint8_t { usual, unbiased, epsilon_outside };

// Where a norm overflows: in each square, in their sum too, or in the cube that its backward takes.
enum class OverflowAt : std::uint8_t { terms, sums, cube };

// A statistic of each row that a norm keeps in a narrower type than the layer's.
struct NarrowStatistic {
  enum class Kind : std::uint8_t { variance, sum_of_squares, scale };
  Kind kind;
  DType dtype;
};

// What a reference is asked to take into account.
struct Assumptions {
  DType compute = DType::fp32;           // the type of intermediate casts
  bool measured = false;                 // replay each sum, and do not infer its partial sums
  std::vector<Index> rank_ends{};        // where each rank's terms end
  std::optional<DType> partial_dtype{};  // each rank's partial sum is rounded to this
  // Each rank's running sum is rounded to this type after every `accumulator_step` terms.
  DType accumulator = DType::fp32;
  Index accumulator_step = 0;
  Index longest_run =
      Index{1} << 19;  // terms that a correct gradient norm adds into one fp32 number
  ExtraCast cast = ExtraCast::none;
  VarianceForm variance = VarianceForm::usual;
  std::optional<NarrowStatistic> narrow_statistic{};
  std::optional<DType> overflow{};  // intermediates have this type's range; fills `peak`
  OverflowAt overflow_at = OverflowAt::terms;
  bool bound = false;  // fills `bound`, where one is known
};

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
  Index distinct_statistics = 0;  // among a norm's rows, counted up to 16
  double shared_roundings = 0;    // roundings of one factor that every element shares
  std::string intermediate{};     // what `peak` measures
  double overflowed_size = 0;     // of an intermediate whose overflow changed `value`

  [[nodiscard]] Index cols() const { return shape.empty() ? 1 : shape.back(); }
  [[nodiscard]] Index rows() const { return cols() == 0 ? 0 : element_count(shape) / cols(); }
  // The first rows and columns, with at most about `elements` in all.
  [[nodiscard]] Region corner(Index elements) const;
};

// A reference whose tiles are whole rows where they fit the cache.
[[nodiscard]] Reference rowwise_reference(Shape shape, std::function<Terms(const Region&)> tile);

[[nodiscard]] Tensor part_of(const Tensor& matrix, const Region& part);
[[nodiscard]] std::vector<double> read_region(const Tensor& tensor, const Region& region);

[[nodiscard]] Reference sliced(const Reference& reference, int dim, Range range);
[[nodiscard]] Reference scaled(const Reference& reference, double factor);
// With `factor` times the other's value added, and the first one's noise.
[[nodiscard]] Reference shifted(const Reference& reference, const Reference& other, double factor);

}  // namespace shardiff
