#include "jump.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// How far a tensor's scale is off, if that is all that is. Rounding mostly scatters.
double scale_error(const TensorJudgement& tensor, double before) {
  if (!tensor.factor) return 0;
  const double error = std::abs(*tensor.factor - 1);
  const double scatter =
      std::sqrt(std::max(0.0, square(tensor.relative_difference) - square(error)));
  return scatter <= 2 * before * std::max(1.0, std::abs(*tensor.factor)) ? error : 0;
}

enum class Growth : std::uint8_t { usual, doubtful, jumped, rescaled };

// What the differences before a tensor were.
struct Earlier {
  double any = 0;
  double activations = 0;  // parameters' gradients can be all noise, and are no layer's input

  [[nodiscard]] double before(const TensorJudgement& tensor) const {
    return tensor.has_tokens ? activations : any;
  }
};

// Relative to the tensor's size. Subnormal numbers, such as fp16's small gradients, have fewer
// bits.
double one_rounding(const TensorJudgement& tensor) {
  const DType dtype = coarser(tensor.dtype, tensor.sharded_dtype);
  return unit_roundoff(dtype) *
         (tensor.rms > 0 ? std::max(1.0, smallest_normal(dtype) / tensor.rms) : 1);
}

double certain_difference(const TensorJudgement& tensor, const Earlier& earlier) {
  const double unit = one_rounding(tensor);
  return std::max(kCertainGrowth * std::max(earlier.before(tensor), unit), kSmallestCertain);
}

// The largest factor on a gradient that the loss may have made of the differences before it.
double most_from_loss(const TensorJudgement& tensor, const Earlier& earlier) {
  if (tensor.phase != Phase::backward || earlier.activations == 0) return 0;
  return std::min(kLossGrowth * std::max(earlier.activations, one_rounding(tensor)), kMostFromLoss);
}

Growth growth_of(const TensorJudgement& tensor, const Earlier& earlier) {
  const double unit = one_rounding(tensor);
  const double before = std::max(earlier.activations, unit);
  if (const double error = scale_error(tensor, before);
      error > std::max(kDoubtfulGrowth * before, kSmallestCertain)) {
    return error < most_from_loss(tensor, earlier) ? Growth::doubtful : Growth::rescaled;
  }
  if (tensor.phase == Phase::update) return Growth::usual;
  const double doubtful =
      std::max(kDoubtfulGrowth * std::max(earlier.before(tensor), unit), kSmallestDoubtful);
  double difference = tensor.relative_difference;
  // The share of gates that flip is about the relative difference of their inputs.
  if (difference > doubtful && tensor.difference_beside_gates && earlier.activations > 0)
    difference = tensor.difference_beside_gates(std::min(2 * before, kMostFlipped));
  if (difference > certain_difference(tensor, earlier)) return Growth::jumped;
  return difference > doubtful ? Growth::doubtful : Growth::usual;
}

// A tolerance that was fitted to the growth would hide it, should it be a fault.
void withhold_tolerances(Judgement& judgement, const Jump& growth) {
  for (auto& tensor : judgement.tensors) tensor.suggested.reset();
  judgement.notes.push_back(
      fmt::format("Before {}, in the {} pass, the difference grows from {:.2g} to {:.2g} in code "
                  "that was not captured. That is more than rounding usually adds, and too little "
                  "to prove a fault, so no tolerance is suggested.",
                  growth.before, word_for(growth.phase), growth.from, growth.to));
}

}  // namespace

void find_jump(Judgement& judgement) {
  Earlier earlier;
  std::string previous;
  std::optional<Jump> doubtful;
  for (auto& tensor : judgement.tensors) {
    if (is_fault(tensor.verdict) || tensor.own_fault) return;
    const Growth growth =
        !tensor.is_result && tensor.inherited ? growth_of(tensor, earlier) : Growth::usual;
    const bool rescaled = growth == Growth::rescaled;
    const Jump jump{.after = previous,
                    .before = tensor.layer,
                    .phase = tensor.phase,
                    .from = growth == Growth::jumped ? earlier.before(tensor) : earlier.activations,
                    .to = tensor.relative_difference,
                    .tensor = tensor.name,
                    .factor = rescaled ? tensor.factor : std::nullopt};
    if (rescaled || growth == Growth::jumped) {
      judgement.jump = jump;
      judgement.verdict = tensor.verdict = Verdict::defect;
      return;
    }
    if (growth == Growth::doubtful && !doubtful) doubtful = jump;

    earlier.any = std::max(earlier.any, tensor.relative_difference);
    if (tensor.has_tokens)
      earlier.activations = std::max(earlier.activations, tensor.relative_difference);
    if (tensor.is_result) previous = tensor.layer;
  }
  if (doubtful) withhold_tolerances(judgement, *doubtful);
}

}  // namespace shardiff
