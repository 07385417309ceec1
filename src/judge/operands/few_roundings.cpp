#include "shardiff/judge/few_roundings.hpp"

#include <algorithm>

#include "shardiff/diff/gap.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {

double shared_unit(DType dtype) {
  return unit_roundoff(is_fp8(dtype) ? DType::bf16 : dtype) *
         (bytes_of(dtype) >= 4 ? kRoundingsOfWideSum : 1);
}

double few_roundings(DType dtype) {
  return (kFewRoundings * shared_unit(dtype)) + (is_fp8(dtype) ? unit_roundoff(dtype) : 0);
}

bool within_few_roundings(const Tensor& expected, const Tensor& actual, DType dtype) {
  const double unit = shared_unit(dtype);
  // The cast to fp8 can part two close values by one step.
  const double step = is_fp8(dtype) ? 2 * unit_roundoff(dtype) : 0;
  const Gap gap = measure_gap(expected, actual, (kRoundingsOfElement * unit) + step);
  const double subnormal = smallest_normal(dtype) * std::max(unit, step);
  return gap.non_finite == 0 && gap.rms <= (few_roundings(dtype) * gap.expected_rms) + subnormal &&
         gap.max_excess <= (kRoundingsOfPeak * unit * gap.expected_rms) + subnormal;
}

}  // namespace shardiff
