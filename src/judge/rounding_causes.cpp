// Why two results that are both right have other bits. This follows from how the work was split.
#include <fmt/format.h>

#include "shardiff/judge/differences.hpp"

namespace shardiff {

Finding stored_in_two_dtypes(DType unsharded, DType sharded) {
  return {Cause::cast_placement, fmt::format("it is {} on one side and {} on the other",
                                             name_of(unsharded), name_of(sharded))};
}

Finding explain_rounding(const Side& sharded, const Role& result, const TensorJudgement& tensor) {
  const Split split = sharded.split_of(result);
  const Formula& formula = *sharded.layer.formula;
  const std::string_view dtype = name_of(tensor.sharded_dtype);
  if (tensor.dtype != tensor.sharded_dtype)
    return stored_in_two_dtypes(tensor.dtype, tensor.sharded_dtype);
  if (split.summed)
    return {Cause::split_sum,
            fmt::format("{} ranks each round a partial sum, and those are then added",
                        split.shares.size())};
  if (&formula == &kClipFormula)
    return {Cause::reduction_order,
            "the norm's terms are grouped and rounded differently, which changes the factor on "
            "every gradient"};

  // Another order of fp32 sums flips a narrow result only where it lies this near a tie.
  const Score& score = tensor.sharded.value_or(Diagnosis{}).score;
  const double share = static_cast<double>(tensor.difference.different) /
                       static_cast<double>(tensor.difference.elements);
  const bool too_many_flips = bytes_of(tensor.dtype) < 4 && tensor.difference.different >= 8 &&
                              share > 0.1 && score.judged > 0;
  const bool is_gemm = &formula == &kLinearFormula && result.name != "grad_bias";
  const bool has_other_casts =
      !is_gemm || (result.name == "output" && sharded.problem().operands.contains("bias"));
  if (has_other_casts && (too_many_flips || (sharded.hints.casts_elsewhere && is_gemm))) {
    return {Cause::cast_placement,
            fmt::format(
                "one side rounds to {} at a step where the other does not, such as before the {}",
                dtype, is_gemm ? "bias" : "gain")};
  }
  if (is_gemm)
    return {Cause::gemm_algorithm,
            "the operands are equal and no sum crosses ranks, so the shard's GEMM added in another "
            "order"};
  return {Cause::reduction_order, is_norm(formula) && result.has_tokens()
                                      ? "each row's statistics are added up in another order"
                                      : "its terms are added up in another order"};
}

}  // namespace shardiff
