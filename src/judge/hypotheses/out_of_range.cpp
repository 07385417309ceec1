#include <fmt/format.h>

#include "shardiff/judge/hypotheses.hpp"
#include "shardiff/judge/suspect.hpp"

namespace shardiff {
namespace {

std::optional<Diagnosis> overflow_in(const Suspect& suspect, DType range, OverflowAt where) {
  Assumptions assumptions = suspect.assumed;
  assumptions.measured = true;
  assumptions.overflow = range;
  assumptions.overflow_at = where;
  Arithmetic arithmetic = suspect.lenient;
  arithmetic.partial = coarser(arithmetic.partial, range);
  arithmetic.compute = coarser(arithmetic.compute, range);
  arithmetic.test_slope = false;
  // Code that squares in 16 bits does its other steps in them too.
  if (is_norm(*suspect.problem.formula))
    arithmetic.operand_unit = 2 * unit_roundoff(arithmetic.compute);
  const Reference reference = suspect.problem.reference(suspect.role.name, assumptions);
  if (reference.overflowed_size == 0 && std::isfinite(suspect.failed.max.value) && !is_fp8(range))
    return std::nullopt;
  const auto score = suspect.fits(suspect.whole(reference), arithmetic, range);
  if (!score || (score->excused == 0 && reference.overflowed_size == 0)) return std::nullopt;
  // The narrow type's noise alone can cover tiny values, with or without an overflow.
  if (score->excused == 0 && suspect.fits(suspect.whole(suspect.reference), arithmetic))
    return std::nullopt;

  double size = reference.overflowed_size;
  std::string what = reference.intermediate;
  if (size == 0) {
    size = score->excused_peak.value;
    const Index at = score->excused_peak.at;
    const double value = std::abs(
        reference.tile({{at / reference.cols(), 1}, {at % reference.cols(), 1}}).value.front());
    if (what.empty() || value > format_of(suspect.strict.result).largest) {
      what = "the result itself";
      size = value;
    }
    if (!reference.shape.empty()) what += " at " + shape_text(unravel(at, reference.shape));
  }
  const double largest = format_of(range).largest;
  return explained(score, {Cause::out_of_range,
                           fmt::format("{} reaches {:.4g}, and {} ends at {:g}", what, size,
                                       name_of(range), largest),
                           {{"size", size}, {"largest", largest}}});
}

}  // namespace

std::optional<Diagnosis> out_of_range(const Suspect& suspect) {
  std::vector<DType> ranges{suspect.strict.result};
  if (suspect.strict.result != DType::fp16) ranges.push_back(DType::fp16);
  const bool norm = is_norm(*suspect.problem.formula);
  for (const DType range : ranges) {
    auto found = overflow_in(suspect, range, OverflowAt::terms);
    if (!found && norm) found = overflow_in(suspect, range, OverflowAt::sums);
    if (found) return found;
  }
  const bool takes_cube =
      norm && suspect.role.name == "grad_input" && suspect.side.compute_dtype() == DType::fp16;
  return takes_cube ? overflow_in(suspect, DType::fp16, OverflowAt::cube) : std::nullopt;
}

}  // namespace shardiff
