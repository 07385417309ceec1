// Why an operand differs between the sides, or between replicas. This needs no reference.
#include <fmt/format.h>

#include "shardiff/diagnose/differences.hpp"
#include "shardiff/diff/gap.hpp"
#include "shardiff/diff/shard_match.hpp"

namespace shardiff {
namespace {

bool equal_after_cast(const Tensor& expected, const Tensor& actual) {
  const DType dtype = coarser(expected.dtype(), actual.dtype());
  const Gap gap = measure_gap(converted(expected, dtype), converted(actual, dtype));
  return gap.max == 0 && gap.non_finite == 0;
}

std::optional<Finding> other_tensor_in_its_place(const Evidence& evidence, const std::string& name,
                                                 const Tensor& actual) {
  const Gap spread =
      measure_gap(actual, filled(actual.dtype(), actual.shape(), static_cast<float>(actual.at(0))));
  // Constant tensors, such as new gains, are equal without sharing anything.
  for (const auto& [other, tensor] : evidence.full) {
    if (spread.max == 0 || other == name || tensor.shape() != actual.shape() ||
        !bitwise_equal(converted(tensor, actual.dtype()), actual))
      continue;
    return Finding{Cause::aliased_weight, fmt::format("it is '{}', bit for bit", other)};
  }
  return std::nullopt;
}

std::optional<Finding> changed_operand(const Evidence& evidence, const Side& sharded,
                                       const Role& operand, const Tensor& expected) {
  const Joined& held = sharded.tensors.at(operand.name);
  const Tensor& actual = held.tensor();
  if (const auto match = match_shards(expected, held, sharded.rank_count, equal_after_cast))
    return Finding{match->cause, match->evidence};

  if (held.layout.kind == Layout::Kind::fused &&
      bitwise_equal(concatenate(held.held_tensors(), held.layout.dim), expected)) {
    return Finding{Cause::shard_order,
                   "the fused tensor was cut as one piece, and not section by section"};
  }
  if (auto alias = other_tensor_in_its_place(evidence, sharded.stage.prefix + operand.name, actual))
    return alias;
  for (const DType dtype : {DType::tf32, DType::fp16, DType::bf16, DType::e4m3, DType::e5m2}) {
    if (!equal_after_cast(after_cast(expected, {dtype}), actual)) continue;
    return Finding{Cause::low_precision_operands,
                   fmt::format("it was rounded to {} on its way to the ranks", name_of(dtype)),
                   {{"mantissa_bits", format_of(dtype).fraction_bits}}};
  }
  return std::nullopt;
}

}  // namespace

Finding disagreeing_replicas(const Joined& held) {
  const auto& other = held.copies.at(1);
  const Difference apart = difference(held.tensor(), other.tensor, {});
  return {Cause::replicas_disagree,
          fmt::format("rank {} differs from rank {} in {} of {}, by up to {:.3g}", other.rank,
                      held.copies.front().rank, apart.different, counted(apart.elements, "element"),
                      apart.max_abs.value),
          {{"rank", static_cast<double>(other.rank)}}};
}

std::optional<Finding> explain_operand(const Evidence& evidence, const Side& sharded,
                                       const Role& operand, const Tensor& expected, bool in_model) {
  const Joined& held = sharded.tensors.at(operand.name);
  const Tensor& actual = held.tensor();
  if (held.replicas_agree() && (sharded.shares_problem || bitwise_equal(expected, actual)))
    return std::nullopt;
  const bool activation = operand.kind == Role::Kind::activation;
  Finding inherited{Cause::inherited,
                    "it differs before this step, which is judged on its own inputs"};
  if (in_model && activation) return inherited;
  if (!held.replicas_agree()) return disagreeing_replicas(held);
  if (equal_after_cast(expected, actual)) {
    if (expected.dtype() == actual.dtype())
      return inherited;  // in the signs of zeros, or NaN payloads
    return stored_in_two_dtypes(expected.dtype(), actual.dtype());
  }
  if (auto finding = changed_operand(evidence, sharded, operand, expected)) return finding;
  const DType dtype = coarser(expected.dtype(), actual.dtype());
  const Gap gap = measure_gap(expected, actual, 2 * unit_roundoff(dtype), smallest_normal(dtype));
  const bool one_ulp = gap.non_finite == 0 && gap.max_relative <= 2 * unit_roundoff(dtype);
  if (one_ulp || (activation && within_few_roundings(expected, actual, dtype))) return inherited;
  return Finding{
      Cause::inputs_differ,
      fmt::format("the two sides were given different values: {} apart (rms), and up to {:.3g}{}",
                  percent(gap.relative_rms()), gap.max,
                  gap.non_finite > 0 ? ", with NaN or infinity on one side" : ""),
      {{"relative_rms", gap.relative_rms()}}};
}

}  // namespace shardiff
