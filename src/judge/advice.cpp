#include "advice.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

// Two units in the last place: for bf16, assert_close's own 1.6e-2.
double two_ulps(DType dtype) { return 4 * unit_roundoff(dtype); }

double rounded_up(double value) {
  if (!(value > 0) || !std::isfinite(value)) return value;
  const double unit = std::pow(10.0, std::floor(std::log10(value)) - 1);
  return to_real(fmt::format("{:.1e}", std::ceil(value / unit) * unit)).value_or(value);
}

}  // namespace

Gap rounding_gap(const Tensor& unsharded, const Tensor& sharded) {
  const DType dtype = coarser(unsharded.dtype(), sharded.dtype());
  return measure_gap(unsharded, sharded, two_ulps(dtype), smallest_normal(dtype));
}

// docs/error-model.md gives the reasons for these factors, and the tolerances test measures them.
std::optional<Suggestion> suggest_tolerance(const TensorJudgement& tensor, const Gap& gap,
                                            bool one_factor) {
  const DType dtype = coarser(tensor.dtype, tensor.sharded_dtype);
  const Index different = tensor.difference.different;
  const auto both = [&](double Score::* sigma) {
    return std::hypot(tensor.unsharded ? tensor.unsharded->score.*sigma : 0,
                      tensor.sharded ? tensor.sharded->score.*sigma : 0);
  };
  double rtol = two_ulps(dtype);
  double atol = two_ulps(dtype) * smallest_normal(dtype);
  if (one_factor) {
    rtol = different > 0 ? std::max(rtol, kHeadroom * gap.max_relative) : 4 * rtol;
  } else if (different >= kEnoughDifferences &&
             different * kCommonOneIn >= tensor.difference.elements) {
    // Enough differences to show their own spread.
    atol = std::max({atol, kHeadroom * gap.max_excess, kRmsHeadroom * gap.rms});
  } else if (dtype == DType::fp32 && different > 0 &&
             different * kRareOneIn < tensor.difference.elements &&
             tensor.difference.max_ulps <= 1 && both(&Score::rms) < kNearlyExactRms) {
    // Only last places differ, and rarely: the sums are nearly exact, as those of tf32 values are.
    atol = std::max(atol, gap.max);
  } else {
    // Too few, so the model says what another seed may bring. An excess means that a cast flipped.
    // The model allows for narrow partial sums, but both sides may have shown that they have none.
    // Where the operands differ too, that allowance is what covers them on another seed.
    const bool are_rounded_once = different > 0 && !tensor.inherited && tensor.unsharded &&
                                  tensor.sharded && tensor.unsharded->score.is_rounded_once &&
                                  tensor.sharded->score.is_rounded_once;
    const double inner = both(are_rounded_once ? &Score::accumulation_sigma : &Score::inner_sigma);
    atol = std::max({atol, kHeadroom * gap.max_excess, kModelSigmas * inner,
                     gap.max_excess > kModelSigmas * inner ? 2 * both(&Score::cast_sigma) : 0});
  }
  Suggestion suggestion{rounded_up(rtol), rounded_up(atol), HUGE_VAL};
  // The largest element fails first. Rounding may work against the fault, in the result and the
  // test.
  if (gap.expected_max > 0) {
    suggestion.catches =
        rounded_up(kCatchMargin * (suggestion.rtol + (3 * unit_roundoff(dtype)) +
                                   ((suggestion.atol + gap.max) / gap.expected_max)));
  }

  return suggestion.catches <= kGrossError ? std::optional(suggestion) : std::nullopt;
}

}  // namespace shardiff
