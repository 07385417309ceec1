// Ways of computing that the strict model rejects, and that are nevertheless right.
#include <fmt/format.h>

#include <algorithm>

#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {

Arithmetic unsliced(const Suspect& suspect) {
  Arithmetic arithmetic = suspect.lenient;
  arithmetic.roundings = suspect.strict.roundings;
  arithmetic.operand_unit = 0;
  return arithmetic;
}

std::optional<Diagnosis> fits_with_cast(const Suspect& suspect, const Problem& problem,
                                        const Assumptions& assumptions,
                                        const std::string& evidence) {
  const auto score = suspect.fits_either_way(suspect.whole(problem), assumptions, suspect.strict);
  // A cast that did not happen only adds scatter, in which a slope could hide.
  if (!score || score->rms >= suspect.failed.rms) return std::nullopt;
  return explained(score, {Cause::cast_placement, evidence});
}

std::optional<Diagnosis> measured_partial_sums(const Suspect& suspect) {
  Assumptions measured = suspect.assumed;
  measured.measured = true;
  return allowed(suspect.fits(suspect.whole(suspect.side.problem())(measured), suspect.strict),
                 {Cause::reduction_order,
                  "its terms cancel, repeat or are sorted, so their sum is as far off as replaying "
                  "it in fp32 shows that it can be"});
}

// Every value of a column then has the same addend rounded onto the same grid, and so errs alike.
std::optional<Diagnosis> rounded_before_addend(const Suspect& suspect) {
  const DType compute = suspect.side.compute_dtype();
  if (!suspect.reference.has_addend || !is_16_bit(compute)) return std::nullopt;
  Assumptions assumptions = suspect.assumed;
  assumptions.rounded_before_addend = true;
  return fits_with_cast(
      suspect, suspect.problem, assumptions,
      fmt::format("it is rounded to {} before the {}", name_of(compute), suspect.addend_name()));
}

std::optional<Diagnosis> mixed_dtypes(const Suspect& suspect) {
  const DType compute = suspect.side.compute_dtype();
  if (!is_16_bit(compute) || suspect.role.own_precision) return std::nullopt;
  const bool mixed = std::ranges::any_of(suspect.side.tensors, [&](const auto& entry) {
    const Role::Use use = suspect.side.role(entry.first).use;
    return use != Role::Use::scale && use != Role::Use::integer &&
           entry.second.tensor().dtype() != compute;
  });
  if (!mixed) return std::nullopt;
  const Finding finding{
      Cause::cast_placement,
      fmt::format("it is computed in {} whatever it is stored in, as under autocast",
                  name_of(compute))};
  Arithmetic arithmetic = unsliced(suspect);
  arithmetic.partial = suspect.strict.partial;
  const PartsUnder parts = suspect.whole(suspect.problem);
  if (const auto score = suspect.fits_either_way(parts, suspect.assumed, arithmetic))
    return explained(score, finding);
  // A result that was itself rounded to that type errs so in every element, not in a few.
  const auto shown = roundings_shown(suspect, compute);
  if (std::ranges::any_of(
          shown, [](const auto& roundings) { return roundings && *roundings < kNoRounding; }))
    return std::nullopt;
  return allowed(suspect.fits_either_way(parts, suspect.assumed, unsliced(suspect)), finding);
}

}  // namespace shardiff
