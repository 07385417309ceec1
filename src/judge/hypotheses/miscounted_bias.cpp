// A bias that is not added exactly once.
#include <fmt/format.h>

#include "shardiff/judge/hypotheses.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {

std::optional<Diagnosis> bias_per_rank(const Suspect& suspect) {
  const auto bias = suspect.problem.find("bias");
  if (!bias || suspect.role.name != "output" || !suspect.split.summed) return std::nullopt;
  const Index ranks = std::ssize(suspect.split.shares);
  TensorMap operands = suspect.problem.operands;
  operands["bias"] = summed(std::vector<Tensor>(ranks, *bias), DType::fp64);
  return explained(
      suspect.fits_leniently(suspect.whole(suspect.problem.with(operands))),
      {Cause::bias_per_rank,
       fmt::format("the bias was added on each of the {} ranks, before their sum", ranks),
       {{"times", static_cast<double>(ranks)}}});
}

std::optional<Diagnosis> miscounted_bias(const Suspect& suspect) {
  const auto bias = suspect.problem.find("bias");
  if (!bias || suspect.role.name != "output") return std::nullopt;
  const Region corner = suspect.reference.corner(65536);
  const auto value = suspect.reference.tile(corner).value;
  const auto actual = read_region(suspect.held.tensor(), corner);
  const auto offsets = read_region(*bias, {{0, 1}, corner.cols});
  const double along = lane_sum(corner.size(), [&](Index i) {
    return (actual[i] - value[i]) * offsets[i % corner.cols.size];
  });
  const double times = std::round(1 + (along / static_cast<double>(corner.rows.size) /
                                       dot(offsets.data(), offsets.data(), corner.cols.size)));
  // Some multiple of the bias would fit a few numbers by chance.
  if (!(times >= 0 && times <= kMaxRanks) || times == 1 || suspect.failed.independent < 8)
    return std::nullopt;

  TensorMap operands = suspect.problem.operands;
  operands["bias"] = scaled(*bias, static_cast<float>(times), DType::fp32);
  const auto score = suspect.fits_leniently(suspect.whole(suspect.problem.with(operands)));
  if (!score) return std::nullopt;
  return Diagnosis{
      .score = *score,
      .observation =
          times == 0 ? "it matches the result without its bias"
                     : fmt::format("it matches the result with its bias added {} times", times)};
}

}  // namespace shardiff
