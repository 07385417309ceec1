#include "one_pass.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "formula.hpp"
#include "shardiff/diff/gap.hpp"
#include "shardiff/judge/few_roundings.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/term_weights.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/parallel.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

double rms_of(const Tensor& tensor) { return measure_gap(tensor, tensor).expected_rms; }

double largest_gradient_rms(const Suspect& suspect) {
  double largest = 0;
  for (const Role& role : suspect.side.roles) {
    if (role.is_result())
      largest = std::max(largest, rms_of(suspect.side.tensors.at(role.name).tensor()));
  }
  return largest;
}

double relative_distance(const Suspect& suspect) {
  const Region region = suspect.window(kGrain);
  const Terms terms = suspect.reference.tile(region);
  const auto actual = suspect.values_in(region);
  const double apart =
      lane_sum(region.size(), [&](Index i) { return square(actual[i] - terms.value[i]); });
  const double size = lane_sum(
      region.size(), [&](Index i) { return std::max(square(terms.value[i]), terms.squares[i]); });
  return std::sqrt(apart / size);
}

// Autocast computes a gradient in 16 bits and then widens it, which its values show.
DType dtype_of_backward(const Suspect& suspect) {
  const DType stored = suspect.side.compute_dtype();
  for (const DType dtype : {DType::bf16, DType::fp16}) {
    if (stored == DType::fp32 && suspect.failed.independent >= kFewestToSearch &&
        holds_only(dtype, suspect.held.tensor()))
      return dtype;
  }
  return stored;
}

// The backward pass's own sums cancel, so its error in an element follows the tensor's `typical`
// size as well as that element's terms. The loss's divisor is rounded too, for all of them alike.
Reference with_backward_noise(Reference reference, DType compute, DType backward, double typical) {
  const double units = kRoundingsOfOtherPass * shared_unit(backward) / unit_roundoff(compute);
  reference.shared_roundings += units;
  reference.tile = [=, tile = reference.tile](const Region& region) {
    Terms terms = tile(region);
    for (Index i = 0; i < region.size(); ++i)
      terms.narrow[i] += square(units) * (square(terms.sum_size(i)) + square(typical));
    return terms;
  };
  return reference;
}

// Weights that are clearly not all 1, and that account for most of the difference. A small gradient
// cannot show them, and is tested with those of the largest.
std::optional<TermWeights> other_weights(const Suspect& suspect, DType dtype) {
  const auto fit_to = [&](const Role& result) {
    const Tensor& gradient = suspect.side.tensors.at(result.name).tensor();
    return fit_term_weights(suspect.problem.operands.at(result.needs.front()),
                            suspect.problem.formula_as<AverageFormula>().averaged_over, gradient,
                            {0, gradient.size()});
  };
  auto fit = fit_to(suspect.role);
  if (!fit) {
    fit = fit_to(*std::ranges::max_element(suspect.side.roles, {}, [&](const Role& role) {
      return role.is_result() ? suspect.side.tensors.at(role.name).tensor().size() : -1;
    }));
  }
  if (!fit || fit->misfit > kLeftWithWeights * fit->plain_misfit) return std::nullopt;
  for (std::size_t term = 0; term < fit->weights.size(); ++term) {
    if (std::abs(fit->weights[term] - 1) >
        (kWeightErrors * fit->errors[term]) + (kRoundingsOfOtherPass * shared_unit(dtype)))
      return fit;
  }
  return std::nullopt;
}

Finding weights_finding(const TermWeights& fit, DType dtype) {
  const Index count = std::ssize(fit.weights);
  const double total = sum_of(fit.weights.data(), count);
  const double mean = total / static_cast<double>(count);
  bool alike = true;
  Strings shares;
  for (Index term = 0; term < count; ++term) {
    alike = alike && std::abs(fit.weights[term] - mean) <=
                         (kWeightErrors * fit.errors[term]) +
                             (kRoundingsOfOtherPass * shared_unit(dtype) * std::abs(mean));
    shares.push_back(percent(fit.weights[term] / total));
  }
  Finding finding{Cause::token_weights,
                  fmt::format("the unsharded gradient gives the {} micro-batches {} of the weight, "
                              "and the ranks give each {}",
                              count, listed(shares, 8), percent(1 / static_cast<double>(count))),
                  {{"least_weight", std::ranges::min(fit.weights)},
                   {"most_weight", std::ranges::max(fit.weights)}}};
  if (alike && std::abs(mean) > kZeroFactor) {
    finding = {
        Cause::wrong_scale,
        fmt::format("the mean of the ranks' gradients is {:.4g} times the unsharded gradient",
                    1 / mean),
        {{"factor", 1 / mean}},
        "Check what each loss is divided by: the number of micro-batches, of ranks and of tokens "
        "should each count once."};
  }
  finding.side = "sharded";
  return finding;
}

}  // namespace

std::optional<Diagnosis> from_one_pass(const Suspect& suspect) {
  if (!suspect.side.hints.other_pass || !std::isfinite(suspect.failed.rms)) return std::nullopt;
  const DType dtype = dtype_of_backward(suspect);
  const double size = rms_of(suspect.held.tensor());
  const auto with_noise = [&](const Problem& problem, double typical) {
    return with_backward_noise(problem.reference(suspect.role.name, suspect.assumed),
                               suspect.strict.compute, dtype, typical);
  };
  if (const auto weights = other_weights(suspect, dtype)) {
    const Problem weighted = suspect.problem.with(&AverageFormula::weights, weights->weights);
    return explained(suspect.score_of(with_noise(weighted, size), suspect.strict),
                     weights_finding(*weights, dtype));
  }
  const auto within_noise = [&](double typical) {
    return allowed(
        suspect.fits(suspect.whole(with_noise(suspect.problem, typical)), suspect.strict),
        {Cause::split_sum,
         fmt::format("the unsharded gradient is within a few roundings to {} of the sum of the "
                     "micro-batches', as one pass over the whole batch would be",
                     name_of(dtype))});
  };
  if (auto found = within_noise(size)) return found;
  // A gradient that should be zero, as that of attention's key bias, is the others' rounding alone.
  const double largest = largest_gradient_rms(suspect);
  if (auto found = size <= shared_unit(dtype) * largest ? within_noise(largest) : std::nullopt)
    return found;

  const double apart = relative_distance(suspect);
  if (apart > kSurelyOther) {
    Finding finding{Cause::inputs_differ,
                    fmt::format("the unsharded gradient is {} away from the mean of the ranks' "
                                "own, and no weights on those close the gap",
                                percent(apart)),
                    {{"relative_rms", apart}},
                    "The fault lies before the reduction. Check that both sides have the same "
                    "samples, parameters and loss."};
    finding.side = "sharded";
    return Diagnosis{suspect.failed, finding};
  }
  return Diagnosis{
      .score = suspect.failed,
      .missing = Missing{
          fmt::format(
              "the unsharded gradient is {} away from the mean of the ranks' own. That is "
              "more than a few roundings to {}, but a deep model can amplify rounding that far",
              percent(apart), name_of(dtype)),
          "Compute both in fp32, with autocast and TF32 off, or in fp64."}};
}

}  // namespace shardiff
