#include "shardiff/diagnose/jump.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// Growth is measured from the largest difference so far, or from one rounding.
constexpr double kCertainGrowth = 20;
constexpr double kDoubtfulGrowth = 6;
// An fp32 function, such as another attention kernel, may be this far off and still be right.
constexpr double kSmallestCertain = 1e-3;
constexpr double kSmallestDoubtful = 1e-5;

// Rounding scatters a tensor. It does not multiply all of it by one factor.
bool is_rescaled(const TensorJudgement& tensor, double before) {
  if (!tensor.factor) return false;
  const double scale_error = std::abs(*tensor.factor - 1);
  const double scatter =
      std::sqrt(std::max(0.0, square(tensor.relative_difference) - square(scale_error)));
  return scale_error > std::max(kDoubtfulGrowth * before, kSmallestCertain) &&
         scatter <= 2 * before * std::max(1.0, std::abs(*tensor.factor));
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
  double largest = 0;
  // Without parameters' gradients, which can be all noise and are no layer's input.
  double largest_activation = 0;
  std::string previous;
  std::optional<Jump> doubtful;
  for (auto& tensor : judgement.tensors) {
    if (is_fault(tensor.verdict)) return;
    const double unit = unit_roundoff(coarser(tensor.dtype, tensor.sharded_dtype));
    const bool updating = tensor.phase == Phase::update;
    const auto grew = [&](double times, double smallest) {
      return !updating &&
             tensor.relative_difference > std::max(times * std::max(largest, unit), smallest);
    };
    if (!tensor.is_result && tensor.inherited) {
      Jump jump{previous, tensor.stage, tensor.phase, largest, tensor.relative_difference};
      if (is_rescaled(tensor, std::max(largest_activation, unit))) {
        jump.from = largest_activation;
        jump.factor = tensor.factor;
      }
      if (jump.factor || grew(kCertainGrowth, kSmallestCertain)) {
        jump.tensor = tensor.name;
        judgement.jump = jump;
        judgement.verdict = tensor.verdict = Verdict::defect;
        return;
      }
      if (!doubtful && grew(kDoubtfulGrowth, kSmallestDoubtful)) doubtful = jump;
    }
    largest = std::max(largest, tensor.relative_difference);
    if (!updating && !tensor.name.ends_with("weight") && !tensor.name.ends_with("bias"))
      largest_activation = std::max(largest_activation, tensor.relative_difference);
    if (tensor.is_result) previous = tensor.stage;
  }
  if (doubtful) withhold_tolerances(judgement, *doubtful);
}

}  // namespace shardiff
