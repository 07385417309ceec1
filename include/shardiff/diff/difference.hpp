#pragma once

#include <array>
#include <optional>
#include <string>

#include "shardiff/mesh/join.hpp"

namespace shardiff {

struct Tolerance {
  double rtol = 0;
  double atol = 0;
  bool equal_nan = false;
};

// assert_close's defaults. For two dtypes, the looser.
[[nodiscard]] Tolerance default_tolerance(DType a, DType b);

// The greatest value seen, and the first place where it was. NaN beats any number.
struct Greatest {
  double value = 0;
  Index at = -1;
  [[nodiscard]] bool beaten_by(double candidate) const;
  void offer(double candidate, Index where);
};

// Bucket 0 counts distances of 0 or 1 ULP, and bucket b those in (2^(b-1), 2^b].
inline constexpr std::size_t kUlpBuckets = 65;

struct Difference {
  Index elements = 0;
  std::string expected_hash;
  std::string actual_hash;

  Index different = 0;
  Index first_at = -1;
  Greatest max_abs;
  std::uint64_t max_ulps = 0;  // NaNs are left out of the ULP figures
  std::array<Index, kUlpBuckets> ulp_histogram{};

  Tolerance tolerance;
  Index mismatched = 0;
  Greatest mismatch_abs;
  Greatest mismatch_rel;
};

// Compares bits, and as torch.testing.assert_close does, in the promoted dtype. Shapes must match.
[[nodiscard]] Difference difference(const Tensor& expected, const Tensor& actual,
                                    Tolerance tolerance);

// Of copies that disagree, the difference of the one that is furthest off.
[[nodiscard]] Difference furthest_difference(const Tensor& expected, const Joined& actual,
                                             Tolerance tolerance);

// The rows and columns, of the tensor as a matrix, in which some element differs.
struct DifferingLines {
  std::vector<bool> rows;
  std::vector<bool> cols;
};
// With no tolerance, an element differs by its bits.
[[nodiscard]] DifferingLines differing_lines(const Tensor& expected, const Tensor& actual,
                                             std::optional<Tolerance> tolerance);

// As difference(), one element at a time: the reference for the fast path.
[[nodiscard]] Difference plain_difference(const Tensor& expected, const Tensor& actual,
                                          Tolerance tolerance);

}  // namespace shardiff
