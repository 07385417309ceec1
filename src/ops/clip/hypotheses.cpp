// Clipping's own hypotheses. A clipped gradient is judged by the norm that its rank used, right or
// wrong, so that a fault in the norm is diagnosed once and not for each gradient.
#include <fmt/format.h>

#include <algorithm>

#include "miscounted_gradients.hpp"
#include "shardiff/diff/gap.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"
#include "shardiff/ops/clip/formula.hpp"

namespace shardiff {
namespace {

std::optional<Diagnosis> rounded_tensor_norms(const Suspect& suspect) {
  if (!suspect.role.own_precision || suspect.strict.compute == suspect.side.compute_dtype())
    return std::nullopt;
  Arithmetic arithmetic = suspect.strict;
  arithmetic.compute = suspect.side.compute_dtype();
  // One rounding of each tensor's norm, where the model allows for several.
  auto score = suspect.fits(suspect.whole(suspect.reference), arithmetic);
  if (score && score->max.value > kSigmasOfWorstCase) score.reset();
  return allowed(score, {Cause::cast_placement,
                         fmt::format("its error fits each tensor's norm being rounded to {}",
                                     name_of(arithmetic.compute))});
}

std::optional<Diagnosis> long_running_norm(const Suspect& suspect) {
  // A running sum of squares loses its small terms, so it can only come out low.
  const bool low = suspect.role.own_precision ? suspect.failed.slope < 0 : suspect.failed.slope > 0;
  if (!low) return std::nullopt;
  Assumptions assumptions = suspect.assumed;
  assumptions.measured = true;
  const Problem one_run = suspect.problem.with(&ClipFormula::longest_run, Index{1} << 60);
  const auto score = suspect.fits(suspect.whole(one_run)(assumptions), suspect.strict);
  if (!score || score->rms > kSigmasOfWorstCase) return std::nullopt;
  return allowed(
      score,
      {Cause::low_precision_accumulation,
       fmt::format("the norm is {} low, as when millions of squares are added into one fp32 number",
                   percent(std::abs(suspect.failed.slope))),
       {{"mantissa_bits", 23}}});
}

// One number has no spread to test, but a sum in a narrow type is a value of that type.
std::optional<Score> fits_as_narrow_norm(const Suspect& suspect, const Arithmetic& arithmetic) {
  const DType dtype = arithmetic.partial;
  const double norm = suspect.held.tensor().at(0);
  const auto near_grid = [&](double value) {
    return std::abs(round_to(static_cast<float>(value), dtype) - value) <=
           4 * unit_roundoff(suspect.strict.result) * value;
  };
  const bool squared = suspect.problem.formula_as<ClipFormula>().norm_type == NormType::two;
  const bool on_grid = near_grid(norm) || (squared && near_grid(square(norm)));
  return on_grid && dtype != suspect.strict.result
             ? suspect.fits(suspect.whole(suspect.reference), arithmetic)
             : std::nullopt;
}

std::optional<Diagnosis> narrowly_reduced_norm(const Suspect& suspect) {
  if (!suspect.role.own_precision || suspect.side.rank_count == 1) return std::nullopt;
  return reduced_narrowly(suspect, [&](const Arithmetic& arithmetic) {
    return fits_as_narrow_norm(suspect, arithmetic);
  });
}

// The gradient that a piece of the suspect was clipped from.
const Tensor& source_of(const Suspect& suspect, const Chunk& piece) {
  const Joined& source = suspect.side.tensors.at(suspect.role.needs.front());
  const auto own = std::ranges::lower_bound(source.chunks, piece.rank, {}, &Chunk::rank);
  const bool same_piece = own != source.chunks.end() && own->rank == piece.rank &&
                          own->tensor.size() == piece.tensor.size();
  return same_piece ? own->tensor : source.tensor();
}

// The norms that would give each rank's piece of the suspect the factor that it has.
ValuesByRank implied_norms(const Suspect& suspect) {
  ValuesByRank norms;
  for (const auto& piece : suspect.held.chunks) {
    const Tensor& source = source_of(suspect, piece);
    if (source.size() != piece.tensor.size()) continue;
    const Gap gap = measure_gap(source, piece.tensor);
    // The inverse of factor = max_norm / (norm + 1e-6).
    if (gap.expected_max > 0 && gap.factor > 0)
      norms[piece.rank] = (suspect.problem.formula_as<ClipFormula>().max_norm / gap.factor) - 1e-6;
  }
  return norms;
}

// A rank with no norm of its own takes the first one's.
std::optional<Score> follows_norms(const Suspect& suspect, const ValuesByRank& norms) {
  if (norms.empty()) return std::nullopt;
  Parts parts;
  for (const auto& piece : suspect.held.chunks) {
    const double norm = norms.contains(piece.rank) ? norms.at(piece.rank) : norms.begin()->second;
    const Problem local =
        suspect.problem.with({{suspect.role.needs.front(), source_of(suspect, piece)}})
            .with(&ClipFormula::given_norm, norm);
    auto part = suspect.own_part(piece, local.reference(suspect.role.name, suspect.assumed));
    if (!part) return std::nullopt;
    parts.push_back(std::move(*part));
  }
  return suspect.fits(parts, suspect.strict);
}

Finding why_factors_differ(const Side& /*sharded*/, const Role& /*result*/,
                           const TensorJudgement& /*tensor*/) {
  return {Cause::reduction_order,
          "the norm's terms are grouped and rounded differently, which changes the factor on every "
          "gradient"};
}

}  // namespace

const Hypotheses& ClipFormula::hypotheses() const {
  static const Hypotheses ordered{
      .correct_forms = {measured_partial_sums, mixed_dtypes},
      .faults = {kOutOfRange,
                 {miscounted_gradients, Cause::double_count, Predicts::values},
                 {rounded_tensor_norms, {}, Predicts::noise},
                 kMisplacedShards,
                 kRoundedOperands,
                 {long_running_norm, Cause::low_precision_accumulation, Predicts::noise},
                 kWrongScale,
                 kScaledShards,
                 {narrowly_reduced_norm, Cause::low_precision_reduction, Predicts::noise},
                 kNoisyOperands,
                 {follows_saved_values, {}, Predicts::noise}},
      .why_bits_differ = why_factors_differ,
      .fits_followed = follows_norms,
      .implied_followed = implied_norms};
  return ordered;
}

}  // namespace shardiff
