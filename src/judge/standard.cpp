#include "shardiff/judge/standard.hpp"

#include <algorithm>

#include "rank_sums.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

bool may_use_tensor_cores(const Side& side, const Role& role, const Reference& reference) {
  if (!reference.product || side.compute_dtype() == DType::fp64) return false;
  return is_16_bit(side.compute_dtype()) ||
         std::ranges::all_of(role.needs, [&](const std::string& name) {
           return side.role(name).use != Role::Use::streamed ||
                  holds_only(DType::tf32, first_elements(side.problem().operands.at(name), 4096));
         });
}

Index most_slices_of(const Role& role, const Standard& standard) {
  const Index terms = standard.own_terms();
  if (role.accumulated) return std::clamp<Index>(terms, 1, kMostMicroBatches);

  if (standard.reference.product)
    return std::clamp<Index>(terms / kFewestProductsInSlice, 1,
                             kMostSlices * (terms >= kLongSum ? 2 : 1));
  return std::clamp<Index>(terms / kFewestTermsInSlice, 1, kMostSlices);
}

}  // namespace

Standard::Standard(const Side& side, const Role& role, Reference fp64, const JudgeOptions& options)
    : reference(std::move(fp64)),
      split(side.split_of(role)),
      assumed(side.assumptions(role)),
      strict(side.arithmetic(role)),
      shards(side.shards_of(role, reference.shape)),
      fp8_operands(reference.product &&
                   std::ranges::any_of(role.needs,
                                       [&](const auto& name) {
                                         return is_fp8(side.problem().operands.at(name).dtype());
                                       })),
      most_slices(most_slices_of(role, *this)) {
  const DType partial = coarser(strict.result, side.compute_dtype());
  if (is_16_bit(partial))
    strict.slope_bias = slope_of_sums_across_ranks(reference, assumed.rank_ends, partial);
  lenient = strict;
  if (may_use_tensor_cores(side, role, reference)) lenient.truncation = kFp32Unit;
  if (reference.product &&
      std::ranges::count(options.allow, Cause::low_precision_operands, &Allowance::cause) > 0)
    lenient.operand_unit = unit_roundoff(DType::tf32);
  allowances.anywhere = lenient;
  if (fp8_operands) allowances.anywhere.truncation = kFp8Truncation;

  lenient.partial = partial;
  if (is_16_bit(partial) && reference.length > 0) lenient.roundings += most_slices;
  allowances.if_small = lenient;
  allowances.if_small.truncation = allowances.anywhere.truncation;
  allowances.if_small.compute = coarser(strict.compute, side.compute_dtype());
}

}  // namespace shardiff
