// Why an operand differs between the sides, or between replicas. This needs no reference.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "../differences.hpp"
#include "pattern.hpp"
#include "shardiff/diff/gap.hpp"
#include "shardiff/judge/few_roundings.hpp"
#include "shardiff/judge/shard_match.hpp"
#include "shardiff/judge/slice_order.hpp"
#include "shardiff/judge/thresholds.hpp"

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
  // Constant tensors, such as those of a new model, are equal without sharing anything.
  for (const auto& [other, tensor] : evidence.full) {
    if (spread.max == 0 || other == name || tensor.shape() != actual.shape() ||
        !bitwise_equal(converted(tensor, actual.dtype()), actual))
      continue;
    return Finding{Cause::aliased_weight, fmt::format("it is '{}', bit for bit", other)};
  }
  return std::nullopt;
}

// The rows or columns of the expected tensor in another order, however they were cut and joined.
std::optional<Finding> reordered_slices(const Tensor& expected, const Tensor& actual, int dim) {
  if (expected.dtype() != actual.dtype() ||
      expected.size() < kFewestInShard * expected.extent(dim) ||
      unordered_hash(expected) != unordered_hash(actual))
    return std::nullopt;
  const auto own = slice_hashes(expected, dim);
  const auto other = slice_hashes(actual, dim);
  const auto order = own == other ? std::nullopt : order_of_slices(own, other, 6);
  if (!order) return std::nullopt;
  return Finding{Cause::shard_order,
                 fmt::format("along dimension {} it holds the unsharded one's {}", dim, *order)};
}

std::optional<Finding> changed_operand(const Evidence& evidence, const Side& sharded,
                                       const Role& operand, const Tensor& expected) {
  const Joined& held = sharded.tensors.at(operand.name);
  const Tensor& actual = held.tensor();
  if (const auto match = match_shards(expected, held, sharded.rank_count, equal_after_cast))
    return finding_of(*match);

  if (held.is(Placement::Kind::fused) &&
      bitwise_equal(concatenate(held.held_tensors(), held.placement.dim), expected)) {
    return Finding{Cause::shard_order,
                   "the fused tensor was cut as one piece, and not section by section"};
  }
  if (held.is(Placement::Kind::shard)) {
    if (auto reordered = reordered_slices(expected, actual, held.placement.dim)) return reordered;
  }
  if (auto alias = other_tensor_in_its_place(evidence, sharded.layer.prefix + operand.name, actual))
    return alias;
  for (const DType dtype : {DType::tf32, DType::fp16, DType::bf16, DType::e4m3, DType::e5m2}) {
    if (!equal_after_cast(after_cast(expected, {dtype}), actual)) continue;
    return Finding{Cause::low_precision_operands,
                   fmt::format("it was rounded to {} on its way to the ranks", name_of(dtype)),
                   {{"mantissa_bits", format_of(dtype).fraction_bits}}};
  }
  return std::nullopt;
}

std::optional<Finding> other_integers(const Tensor& expected, const Tensor& actual) {
  const Difference apart = difference(expected, actual, {});
  if (apart.different == 0) return std::nullopt;
  return Finding{Cause::inputs_differ,
                 fmt::format("the two sides were given different values in {}, first at {}",
                             counted(apart.different, "element"),
                             shape_text(unravel(apart.first_at, expected.shape())))};
}

// A ReLU's input that is near zero may round to either sign, and its gradient is then zero on one
// side only. Such elements are left out, if they are no more than `most_flipped` of all, plus a
// few.
double difference_beside_gates(const Tensor& expected, const Tensor& actual, const Gap& gap,
                               double most_flipped) {
  constexpr Index kRun = 4096;
  std::vector<double> e(kRun);
  std::vector<double> a(kRun);
  double flipped = 0;
  double rest = 0;
  for (Index begin = 0; begin < expected.size(); begin += kRun) {
    const Index count = std::min(kRun, expected.size() - begin);
    expected.read(begin, count, e.data());
    actual.read(begin, count, a.data());
    for (Index i = 0; i < count; ++i) {
      const double apart = std::abs(a[i] - e[i]);
      const bool flips = (a[i] == 0 || e[i] == 0) && apart > gap.expected_rms * kLeastGate;
      flipped += flips ? 1 : 0;
      rest += flips ? 0 : apart * apart;
    }
  }
  const auto size = static_cast<double>(expected.size());
  return flipped > 0 && flipped <= (most_flipped * size) + kFewFlips && gap.expected_rms > 0
             ? std::sqrt(rest / size) / gap.expected_rms
             : gap.relative_rms();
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
  const bool exact = operand.use == Role::Use::integer;
  if (in_model && activation && !exact) return inherited;
  if (!held.replicas_agree()) return disagreeing_replicas(held);
  if (exact) return other_integers(expected, actual);
  if (equal_after_cast(expected, actual)) {
    if (expected.dtype() == actual.dtype())
      return inherited;  // in the signs of zeros, or NaN payloads
    return stored_in_two_dtypes(expected.dtype(), actual.dtype());
  }
  if (auto finding = changed_operand(evidence, sharded, operand, expected)) return finding;
  if (auto finding =
          systematic_difference(expected, actual, sharded.shards_of(operand, expected.shape())))
    return finding;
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

void question_inheritance(const Side& sharded, const Role& operand, const Tensor& expected,
                          const Gap& gap, TensorJudgement& tensor) {
  const Joined& held = sharded.tensors.at(operand.name);
  if (!held.replicas_agree()) tensor.own_fault = disagreeing_replicas(held);
  if (gap.non_finite > 0) {
    tensor.own_fault = {
        Cause::inputs_differ,
        fmt::format("it has NaN or infinity on one side only, in {}",
                    counted(gap.non_finite, "element")),
        {},
        "Look at the code just before this layer: a row that is masked out whole, a "
        "division by zero, or memory that was never written."};
  }
  if (operand.phase == Phase::backward && gap.non_finite == 0) {
    tensor.difference_beside_gates = [expected, actual = held.tensor(), gap](double most_flipped) {
      return difference_beside_gates(expected, actual, gap, most_flipped);
    };
  }
  tensor.find_pattern = [expected, actual = held.tensor(),
                         shards = sharded.shards_of(operand, expected.shape())](double smallest) {
    return systematic_difference(expected, actual, shards, smallest);
  };
}

Finding finding_of(const ShardMatch& match) {
  Finding finding{match.cause, match.evidence};
  if (match.sections > 1) {
    finding.remedy =
        "A fused weight must be cut as its output is read: section by section on both sides, or on "
        "neither. If each rank is meant to hold its part of every section, check again with "
        "--layout NAME=fused:A,B,... and the sections' sizes.";
  }
  return finding;
}

}  // namespace shardiff
