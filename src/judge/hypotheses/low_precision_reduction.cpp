#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/suspect.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {

namespace {

// Whether the elements, less any addend that was added afterwards, are values of `dtype`.
bool lies_on_grid(const Suspect& suspect, DType dtype) {
  const Region region = suspect.window(1024);
  const auto actual = suspect.values_in(region);
  const auto addend = suspect.addend();
  const auto offsets =
      addend ? read_region(*addend, {{0, 1}, region.cols}) : std::vector<double>(region.cols.size);
  const auto is_on_grid = [&](Index i, double offset) {
    const double nearest = round_to(static_cast<float>(actual[i] - offset), dtype);
    return std::abs(nearest + offset - actual[i]) <=
           unit_roundoff(suspect.strict.result) * std::abs(actual[i]);
  };
  Index on_grid = 0;
  for (Index i = 0; i < region.size(); ++i)
    on_grid += is_on_grid(i, 0) || is_on_grid(i, offsets[i % region.cols.size]) ? 1 : 0;
  return dtype != suspect.strict.result && kOneMissIn * (region.size() - on_grid) <= region.size();
}

}  // namespace

std::optional<Score> fits_as_narrow_sum(const Suspect& suspect, const Arithmetic& arithmetic,
                                        double least_left) {
  const DType dtype = arithmetic.partial;
  const bool on_grid = lies_on_grid(suspect, dtype);
  // fp8's noise would cover most defects of a wider result.
  if (is_fp8(dtype) && !on_grid && !is_16_bit(suspect.strict.result)) return std::nullopt;
  Assumptions replayed = suspect.assumed;
  replayed.measured = true;
  const Reference plain = suspect.problem.reference(suspect.role.name, replayed);
  replayed.partial_dtype = dtype;
  const Reference rounded = suspect.problem.reference(suspect.role.name, replayed);
  const auto score = suspect.fits(suspect.whole(rounded), arithmetic);
  if (!score) return std::nullopt;
  // Rounding each rank's partial sum must bring the reference closer. Other noise would not.
  const double unrounded =
      suspect.score_of(shifted(shifted(rounded, rounded, -1), plain, 1), arithmetic).rms;
  const bool closer = suspect.known.contains(Cause::low_precision_reduction) ||
                      unrounded >= score->rms * least_left;
  // The errors of real activations have a pattern, since a few terms carry each sum. Values on the
  // grid, or a far closer fit, say more than the errors' form does.
  const bool plain_to_see = !suspect.reference.integral && (on_grid || unrounded > 2 * score->rms);
  return closer && (plain_to_see || looks_like_rounding(suspect, *score)) ? score : std::nullopt;
}

std::optional<Diagnosis> narrow_reduction(const Suspect& suspect) {
  if (!suspect.split.summed) return std::nullopt;
  return reduced_narrowly(suspect, [&](const Arithmetic& arithmetic) {
    return fits_as_narrow_sum(suspect, arithmetic, kLeftWithoutPartials);
  });
}

std::optional<Diagnosis> reduced_narrowly(
    const Suspect& suspect, const std::function<std::optional<Score>(const Arithmetic&)>& fits) {
  for (const DType dtype : kNarrowTypes) {
    if (coarser(dtype, suspect.strict.result) != dtype) continue;
    Arithmetic arithmetic = suspect.strict;
    arithmetic.partial = dtype;
    arithmetic.compute = coarser(arithmetic.compute, dtype);
    arithmetic.underflow = 0;
    const auto score = fits(arithmetic);
    if (!score) continue;
    // The order of the additions is not known, so their roundings are not replayed.
    return allowed(
        score,
        precision_finding(
            Cause::low_precision_reduction,
            fmt::format("it matches a sum across {} ranks in {} ({} mantissa bits)",
                        suspect.side.rank_count, name_of(dtype), format_of(dtype).fraction_bits),
            dtype));
  }
  return std::nullopt;
}

}  // namespace shardiff
