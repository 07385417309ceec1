#include <fmt/format.h>

#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/suspect.hpp"

namespace shardiff {

std::optional<Diagnosis> overflow_in(const Suspect& suspect, const Problem& problem, DType range,
                                     bool narrow_steps) {
  Assumptions assumptions = suspect.assumed;
  assumptions.measured = true;
  assumptions.overflow = range;
  Arithmetic arithmetic = suspect.lenient;
  arithmetic.partial = coarser(arithmetic.partial, range);
  arithmetic.compute = coarser(arithmetic.compute, range);
  arithmetic.test_slope = false;
  if (narrow_steps) arithmetic.operand_unit = 2 * unit_roundoff(arithmetic.compute);
  const Reference reference = problem.reference(suspect.role.name, assumptions);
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

std::vector<DType> overflow_ranges(const Suspect& suspect) {
  std::vector<DType> ranges{suspect.strict.result};
  if (suspect.strict.result != DType::fp16) ranges.push_back(DType::fp16);
  return ranges;
}

std::optional<Diagnosis> out_of_range(const Suspect& suspect) {
  for (const DType range : overflow_ranges(suspect)) {
    if (auto found = overflow_in(suspect, suspect.problem, range, false)) return found;
  }
  return std::nullopt;
}

}  // namespace shardiff
