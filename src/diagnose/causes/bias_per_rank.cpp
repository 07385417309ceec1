#include <fmt/format.h>

#include "shardiff/diagnose/hypotheses.hpp"
#include "shardiff/diagnose/suspect.hpp"

namespace shardiff {

std::optional<Explanation> bias_per_rank(const Suspect& suspect) {
  const auto bias = suspect.problem.find("bias");
  if (!bias || suspect.role.name != "output" || !suspect.split.summed) return std::nullopt;
  const Index ranks = std::ssize(suspect.split.pieces);
  TensorMap operands = suspect.problem.operands;
  operands["bias"] = summed(std::vector<Tensor>(ranks, *bias), DType::fp64);
  return explained(
      suspect.fits_leniently(suspect.whole(suspect.problem.with(operands))),
      {Cause::bias_per_rank,
       fmt::format("the bias was added on each of the {} ranks, before their sum", ranks),
       {{"times", static_cast<double>(ranks)}}});
}

}  // namespace shardiff
