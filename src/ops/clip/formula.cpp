#include "shardiff/ops/clip/formula.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "shardiff/backend/kernels.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/parallel.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// Measured once for all the gradients, since every result's reference rests on them.
struct NormTerms {
  std::map<std::string, double> powers;  // each gradient's sum of |x|^p
  double total = 0;
  Index longest = 0;
  double elements = 0;
  mutable std::map<Index, double> replayed_errors;  // by the length of a run, once asked for
};

const NormTerms& terms_of(const Problem& problem) {
  return std::any_cast<const NormTerms&>(*problem.measured);
}

double combined(NormType type, double a, double b) {
  const std::array both{a, b};
  return type == NormType::infinity ? largest_magnitude(both.data(), 2) : a + b;
}

SHARDIFF_VECTORISED double power_sum(NormType type, const double* x, Index count) {
  if (type == NormType::infinity) return largest_magnitude(x, count);
  return type == NormType::two ? dot(x, x, count)
                               : lane_sum(count, [=](Index i) { return std::abs(x[i]); });
}

double counted_power(const Problem& problem) {
  const auto& form = problem.formula_as<ClipFormula>();
  const NormType type = form.norm_type;
  const NormTerms& terms = terms_of(problem);
  const auto times = std::views::values(form.counts);
  const bool only_adds = std::ranges::all_of(times, [](double count) { return count >= 1; });
  double total = only_adds ? terms.total : 0;
  if (only_adds && type == NormType::infinity) return total;
  if (only_adds) {
    for (const auto& [name, count] : form.counts) total += (count - 1) * terms.powers.at(name);
    return total;
  }
  // Subtracting what is left out could cancel, so the rest is added up anew.
  for (const auto& [name, power] : terms.powers) {
    const double count = form.counts.contains(name) ? form.counts.at(name) : 1;
    total =
        combined(type, total, power * (type == NormType::infinity ? std::min(count, 1.0) : count));
  }
  return total;
}

// The error of a sum of |x|^p that is kept in one fp32 number, restarted every `run` elements.
double running_sum_error(const Tensor& gradient, NormType type, Index run) {
  double error = 0;
  float running = 0;
  for (Index begin = 0; begin < gradient.size(); begin += kClipChunk) {
    for (const float value :
         slice(gradient.flattened(), 0, {begin, std::min(kClipChunk, gradient.size() - begin)})
             .floats()) {
      running += type == NormType::two ? value * value : std::abs(value);
      error -= type == NormType::two ? square(value) : std::abs(double{value});
    }
    if ((begin + kClipChunk) % run == 0) error += std::exchange(running, 0.0F);
  }
  return error + running;
}

// The relative variance of the norm from fp32 arithmetic. Its terms are positive, so no partial sum
// exceeds the total, and each addition adds at most U^2 / 4. The longest chain of them runs through
// one chunk, then the gradients, then the ranks.
double norm_drift(const Problem& problem, const Assumptions& assumptions) {
  const auto& form = problem.formula_as<ClipFormula>();
  const NormType type = form.norm_type;
  if (form.given_norm || type == NormType::infinity) return 0;
  const NormTerms& measured = terms_of(problem);
  if (assumptions.measured && !measured.replayed_errors.contains(form.longest_run)) {
    double& sum = measured.replayed_errors[form.longest_run];
    for (const auto& [name, gradient] : problem.operands)
      sum += std::abs(running_sum_error(gradient, type, form.longest_run));
  }
  const double error = assumptions.measured ? measured.replayed_errors.at(form.longest_run) : 0;
  const double total = measured.total;
  const auto terms =
      static_cast<double>(std::min(measured.longest, kClipChunk) + std::ssize(problem.operands) +
                          std::ssize(assumptions.rank_ends));
  // A subnormal square loses up to half a step.
  const double lost = error + (type == NormType::two ? measured.elements * kFp32Subnormal / 2 : 0);
  const double replayed = std::isfinite(lost) && total > 0 ? lost / total : 0;
  // A root halves a small relative error, and a large one less so.
  return (square(kFp32Unit) * terms / 4) +
         square(type == NormType::two ? 1 - std::sqrt(std::max(0.0, 1 - replayed)) : replayed);
}

SHARDIFF_VECTORISED Terms scaled_terms(std::vector<double> values, double factor, double wide,
                                       double narrow) {
  Terms terms{.wide = std::vector<double>(values.size()),
              .narrow = std::vector<double>(values.size())};
#pragma GCC ivdep
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] *= factor;
    terms.wide[i] = wide * square(values[i]);
    terms.narrow[i] = narrow * square(values[i]);
  }
  terms.value = std::move(values);
  return terms;
}

}  // namespace

std::vector<Role> ClipFormula::roles(const TensorMap& tensors) const {
  using enum Role::Kind;
  std::vector<Role> roles;
  Strings gradients;
  for (const auto& name : names_after("grad.", tensors)) {
    gradients.push_back("grad." + name);
    roles.push_back({gradients.back(), activation, Phase::update});
  }
  if (gradients.empty())
    throw InputError("no tensor is named grad.NAME, so there is nothing to clip");
  roles.push_back({.name = "total_norm",
                   .kind = result,
                   .phase = Phase::update,
                   .needs = gradients,
                   .own_precision = true});
  for (const auto& name : names_after("clipped.", tensors)) {
    roles.push_back({.name = "clipped." + name,
                     .kind = result,
                     .phase = Phase::update,
                     .needs = {"grad." + name},
                     .follows = "total_norm"});
  }
  roles = present_roles(roles, tensors);
  for (const auto& role : roles) {
    const Index expected = role.follows.empty() ? 1 : tensors.at(role.needs.front()).size();
    if (role.is_result() && tensors.at(role.name).size() != expected) {
      throw InputError("'{}' has the shape {}, and should have {}", role.name,
                       shape_text(tensors.at(role.name).shape()), counted(expected, "element"));
    }
  }
  return roles;
}

std::any ClipFormula::measure(const TensorMap& operands) const {
  const NormType type = norm_type;
  NormTerms terms;
  for (const auto& [name, gradient] : operands) {
    std::vector<double> runs(ceil_div(gradient.size(), kGrain));
    parallel_runs(gradient.size(), kGrain,
                  [&, flat = gradient.flattened()](Index begin, Index count) {
                    runs[begin / kGrain] =
                        power_sum(type, read_region(flat, {{0, 1}, {begin, count}}).data(), count);
                  });
    double& power = terms.powers[name];
    for (const double run : runs) power = combined(type, power, run);
    terms.total = combined(type, terms.total, power);
    terms.longest = std::max(terms.longest, gradient.size());
    terms.elements += static_cast<double>(gradient.size());
  }
  return terms;
}

Reference ClipFormula::reference(const Problem& problem, const std::string& result,
                                 const Assumptions& assumptions) const {
  const bool is_total = result == "total_norm";
  const double power = counted_power(problem);
  const double norm = given_norm.value_or(norm_type == NormType::two ? std::sqrt(power) : power);
  const double peak = norm_type == NormType::two ? square(norm) : norm;
  const bool overflowed = assumptions.overflow && peak > format_of(*assumptions.overflow).largest;
  const double coefficient = overflowed ? 0 : std::min(max_norm / (norm + 1e-6), 1.0);
  const double factor = is_total ? norm : coefficient;
  const Tensor source = is_total
                            ? filled(DType::fp32, {}, 1)
                            : problem.operands.at("grad." + result.substr(result.find('.') + 1));

  // PyTorch rounds each tensor's norm, the total, its sum with 1e-6, the reciprocal and the
  // coefficient. With the product that is six roundings of u^2 / 2 each, and the
  // rest is for ranks that round their own norms. In fp16 the reciprocal and the coefficient can be
  // subnormal, and then lose more.
  const double smallest = std::min(1 / (norm + 1e-6), coefficient);
  const double coarseness = is_total || !(smallest > 0)
                                ? 1
                                : std::max(1.0, smallest_normal(assumptions.compute) / smallest);
  const double narrow = 3.5 * square(coarseness);
  const double wide = norm_drift(problem, assumptions);
  const double elements = terms_of(problem).elements;
  const double bound = std::expm1(
      (elements * kFp32Unit) + (coarseness * static_cast<double>(8 + assumptions.rank_ends.size()) *
                                unit_roundoff(assumptions.compute)));

  Reference reference = rowwise_reference(source.shape(), [=](const Region& region) {
    Terms terms = scaled_terms(read_region(source, region), factor, wide, narrow);
    // Implementations differ in what a NaN norm does to the gradients, so these are not judged.
    if (std::isnan(norm)) terms.wide.assign(region.size(), HUGE_VAL);
    if (assumptions.overflow) terms.peak.assign(region.size(), peak);
    for (Index i = 0; assumptions.bound && i < region.size(); ++i) {
      terms.bound.push_back(bound *
                            (std::abs(terms.value[i]) + smallest_normal(assumptions.compute)));
    }
    return terms;
  });
  reference.shared_roundings = 5 * coarseness;
  reference.intermediate = norm_type == NormType::two ? "the sum of squares" : "the norm";
  reference.overflowed_size = overflowed && !is_total ? peak : 0;
  return reference;
}

}  // namespace shardiff
