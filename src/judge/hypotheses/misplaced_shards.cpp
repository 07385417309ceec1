#include <algorithm>

#include "../differences.hpp"
#include "shardiff/diff/gap.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/shard_match.hpp"
#include "shardiff/judge/suspect.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {

std::optional<Diagnosis> misplaced_shards(const Suspect& suspect) {
  // The unsharded result suggests the arrangement, and the reference then tests it.
  const auto roughly_same = [](const Tensor& expected, const Tensor& actual) {
    return measure_gap(expected, actual).relative_rms() < kRoughlySame;
  };
  const auto match =
      match_shards(suspect.counterpart, suspect.held, suspect.side.rank_count, roughly_same);
  if (!match) return std::nullopt;
  const bool flat_reference = suspect.reference.shape.size() == 1;
  // Runs of a flat reference are cut along dimension 0 too, so their bounds only need scaling.
  const Index step =
      flat_reference && match->dim == 0 ? stride_of(suspect.counterpart.shape(), 0) : 1;
  if (flat_reference ? match->dim > 0 : match->dim < 0) return std::nullopt;
  const int dim = std::max(match->dim, 0);
  const auto score = suspect.fits_leniently([&](const Assumptions& assumptions) {
    const Reference reference = in_shape_of(
        suspect.problem.reference(suspect.role.name, assumptions), suspect.counterpart.shape());
    const auto stretched = [&](Range range) {
      return Range{range.begin * step, range.size * step};
    };
    Parts parts;
    for (std::size_t i = 0; i < match->place.size(); ++i) {
      parts.push_back(
          {slice(suspect.held.tensor().reshaped(reference.shape), dim, stretched(match->place[i])),
           sliced(reference, dim, stretched(match->source[i]))});
    }
    return parts;
  });
  return explained(score, finding_of(*match));
}

}  // namespace shardiff
