// An addend that is not added exactly once.
#include <fmt/format.h>

#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {

std::optional<Diagnosis> miscounted_addend(const Suspect& suspect) {
  const auto addend = suspect.addend();
  if (!addend) return std::nullopt;
  const Region corner = suspect.reference.corner(65536);
  const auto value = suspect.reference.tile(corner).value;
  const auto actual = read_region(suspect.held.tensor(), corner);
  const auto offsets = read_region(*addend, {{0, 1}, corner.cols});
  const double along = lane_sum(corner.size(), [&](Index i) {
    return (actual[i] - value[i]) * offsets[i % corner.cols.size];
  });
  const double times = std::round(1 + (along / static_cast<double>(corner.rows.size) /
                                       dot(offsets.data(), offsets.data(), corner.cols.size)));
  // Some multiple of the addend would fit a few numbers by chance.
  if (!(times >= 0 && times <= kMaxRanks) || times == 1 ||
      suspect.failed.independent < kFewestToFit)
    return std::nullopt;

  const Problem repeated =
      suspect.with_addend(scaled(*addend, static_cast<float>(times), DType::fp32));
  const auto score = suspect.fits_leniently(suspect.whole(repeated));
  if (!score) return std::nullopt;
  return Diagnosis{
      .score = *score,
      .observation = times == 0 ? "it matches the result without its " + suspect.addend_name()
                                : fmt::format("it matches the result with its {} added {} times",
                                              suspect.addend_name(), times)};
}

}  // namespace shardiff
