// Why two results that are both right have other bits. This follows from how the work was split.
#include <fmt/format.h>

#include "differences.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {

Finding stored_in_two_dtypes(DType unsharded, DType sharded) {
  return {Cause::cast_placement, fmt::format("it is {} on one side and {} on the other",
                                             name_of(unsharded), name_of(sharded))};
}

std::optional<Finding> sum_is_split(const Side& sharded, const Role& result) {
  const Split split = sharded.split_of(result);
  if (!split.summed) return std::nullopt;
  return Finding{Cause::split_sum,
                 fmt::format("{} ranks each round a partial sum, and those are then added",
                             split.shares.size())};
}

bool flips_too_often(const TensorJudgement& tensor) {
  const Difference& difference = tensor.difference;
  const double share =
      static_cast<double>(difference.different) / static_cast<double>(difference.elements);
  return bytes_of(tensor.dtype) < 4 && difference.different >= kFewestToFit &&
         share > kMostFlippedByOrder && tensor.sharded && tensor.sharded->score.judged > 0;
}

Finding rounded_elsewhere(const TensorJudgement& tensor, std::string_view example) {
  return {Cause::cast_placement,
          fmt::format("one side rounds to {} at a step where the other does not{}{}",
                      name_of(tensor.sharded_dtype), example.empty() ? "" : ", such as ", example)};
}

Finding why_sums_differ(const Side& sharded, const Role& result, const TensorJudgement& tensor) {
  if (auto split = sum_is_split(sharded, result)) return *split;
  if (flips_too_often(tensor)) return rounded_elsewhere(tensor, "");
  return {Cause::reduction_order, "its terms are added up in another order"};
}

Finding explain_rounding(const Side& sharded, const Role& result, const TensorJudgement& tensor) {
  if (tensor.dtype != tensor.sharded_dtype)
    return stored_in_two_dtypes(tensor.dtype, tensor.sharded_dtype);
  return sharded.layer.formula->hypotheses().why_bits_differ(sharded, result, tensor);
}

}  // namespace shardiff
