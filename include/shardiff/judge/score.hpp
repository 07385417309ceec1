#pragma once

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "shardiff/diff/difference.hpp"
#include "shardiff/judge/reference.hpp"

// Measures a tensor's error in sigmas. docs/error-model.md derives the noise and the limits.
namespace shardiff {

// The arithmetic that a result is held to.
struct Arithmetic {
  DType result = DType::fp32;
  DType compute = DType::fp32;      // of intermediate casts
  DType partial = DType::fp32;      // of sums that are rounded and added again
  Index roundings = 1;              // how many such sums: ranks, slices, micro-batches
  double wide_unit = kFp32Unit;     // the accumulator's unit roundoff
  double truncation = 0;            // that of an accumulator that truncates, as tensor cores do
  double accumulator_variance = 0;  // of a narrow accumulator, relative to a partial sum squared
  double operand_unit = 0;          // operands were rounded, in a way that is not known
  double underflow = 0;             // the smallest normal of an intermediate, if above the result's
  double slope_bias = 0;  // what sums across ranks are known to add to the slope, either way
  bool test_slope = true;
  bool operator==(const Arithmetic&) const = default;
};

// Rows and columns that hold errors beyond the limit.
struct Outliers {
  Index count = 0;
  std::vector<bool> rows;
  std::vector<bool> cols;
  Index beyond_bound = 0;
};

// Each test's figure over its limit, so that 1 or less passes.
struct Excess {
  double rms = 0;
  double max = 0;
  double slope = 0;
};

// Relative errors that would not have passed, with chance and every allowance against them. Each
// scales its part of the result before the last rounding. `element` is added to one element, and is
// relative to the tensor's rms value.
struct Power {
  double whole = HUGE_VAL;
  double shard = HUGE_VAL;
  double row = HUGE_VAL;
  double element = HUGE_VAL;
};

struct Score {
  Index judged = 0;
  Index unjudged = 0;      // the reference is not finite there, or is all noise
  Index occupied = 0;      // the reference or the result is not zero there
  double independent = 0;  // how many of the judged elements have distinct values
  double rms = 0;
  Greatest max;
  // The form of the errors is taken without the exact zeros of a sparse gradient.
  double density = 1;
  double dense_rms = 0;
  double kurtosis = 0;  // 3 for Gaussian errors, and large if a few elements carry them
  double slope = 0;     // of the error on the reference: the result is 1 + slope times too large
  double rms_limit = 0;
  double max_limit = 0;
  double relative_noise = 0;      // rms sigma over the rms value
  double inner_sigma = 0;         // the largest sigma from accumulation and partial sums alone
  double cast_sigma = 0;          // and from intermediate casts
  double accumulation_sigma = 0;  // and from fp32 additions alone
  bool is_rounded_once = false;   // enough elements show that no partial sum was narrowed
  Index excused = 0;              // elements that an assumed overflow accounts for
  Greatest excused_peak;
  Outliers outliers;

  double inexact = 0;  // the share of elements that are not the rounded reference
  Excess excess;       // the worst of the whole tensor's and each shard's
  std::vector<double> shard_slopes;
  Index worst_shard = -1;  // one that fails on its own
  Power power;

  [[nodiscard]] bool sigmas_pass() const { return excess.rms <= 1 && excess.max <= 1; }
  [[nodiscard]] bool passes() const { return sigmas_pass() && excess.slope <= 1; }
};

// The parts of a result that different ranks computed, along one dimension of its reference.
struct Shards {
  int dim = 0;
  std::vector<Index> ranks{};
  std::vector<Range> ranges{};
};

// The most that the allowances could add to an arithmetic. Only the power depends on them.
struct Allowances {
  Arithmetic anywhere;  // granted to any result
  Arithmetic if_small;  // to one with too few elements to show how its error is spread
};

// Values to be scored, and the arithmetic that they are held to.
struct Subject {
  Tensor actual;
  Arithmetic arithmetic;
  Shards shards{};  // each is tested on its own too
  std::optional<Allowances> allowances{};
};

struct ScoreOptions {
  Index sample = 0;                 // judge random tiles with about this many elements in all
  std::optional<DType> overflow{};  // excuse non-finite elements whose peak leaves this range
  bool stop_early = false;          // give up at the first element beyond the limit
  bool locate = false;              // fill Score::outliers
  std::optional<Region> only{};
};

// Scores each subject, computing each tile of the reference once. The result does not depend on
// the number of threads.
[[nodiscard]] std::vector<Score> score(const Reference& reference,
                                       const std::vector<Subject>& subjects,
                                       const ScoreOptions& options);

}  // namespace shardiff
