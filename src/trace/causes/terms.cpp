// Fits a weight to what each backward pass on each rank added to a gradient: once for the ranks'
// final gradient, and once for the reference's. The two sets of weights should be the same.
#include <cmath>

#include "../locate/slices.hpp"
#include "hypotheses.hpp"
#include "shardiff/backend/cpu/least_squares.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kMostFittedTerms = 256;

struct PassTerms {
  std::vector<std::vector<double>> sums;
  std::vector<std::pair<Index, Index>> origins;  // the rank, and which of its backward passes
};

// Replicas bring the same terms, and count once. Nothing if some rank cuts this dimension.
PassTerms terms_along(const DiagnosisContext& context, const SharedParameter& parameter,
                      const Shape& shape, std::size_t dim, double limit) {
  PassTerms terms;
  std::map<Index, Index> passes;
  const Strings& names = parameter.candidate.first().names;
  for (const auto& term : context.matcher.candidate.terms) {
    if (term.step != context.step || term.name != names.front()) continue;
    if (term.margins.shape.size() != shape.size() || term.margins.shape[dim] != shape[dim] ||
        terms.sums.size() > kMostFittedTerms)
      return {};
    const Index pass = ++passes[term.rank];
    const auto sums = term.margins.along(dim);
    const double size = distance(sums, sums, 0);
    if (size == 0 || std::ranges::any_of(terms.sums, [&](const auto& other) {
          return distance(sums, other) <= limit * size;
        }))
      continue;
    terms.sums.emplace_back(sums.begin(), sums.end());
    terms.origins.emplace_back(term.rank, pass);
  }
  return terms;
}

why::WrongTerms::Origin origin_of(const PassTerms& terms, const std::vector<std::size_t>& chosen) {
  std::array<std::set<Index>, 2> all;
  std::array<std::set<Index>, 2> own;
  const auto add = [&](std::size_t term, auto& sets) {
    sets[0].insert(terms.origins[term].first);
    sets[1].insert(terms.origins[term].second);
  };
  for (std::size_t term = 0; term < terms.origins.size(); ++term) add(term, all);
  for (const std::size_t term : chosen) add(term, own);
  if (own[1] == all[1]) return {own[0], {}};
  return {own[0] == all[0] ? std::set<Index>{} : own[0], own[1]};
}

std::optional<StepCause> from_ratios(const PassTerms& terms, const std::vector<double>& ratios) {
  const auto near = [](double a, double b) {
    return std::abs(a - b) <= kSameWeight * std::max(std::abs(b), 1.0);
  };
  // A factor on all of them may be a loss scale, or a second fault.
  double usual = ratios.back();
  for (const double ratio : ratios) {
    if (near(usual, 0) || near(ratio, 1)) usual = ratio;
  }
  std::vector<std::size_t> odd;
  why::WrongTerms found{};
  for (std::size_t i = 0; i < ratios.size(); ++i) {
    if (near(ratios[i], usual)) continue;
    odd.push_back(i);
    found.weights.emplace_back(origin_of(terms, {i}), ratios[i] / usual);
  }
  if (odd.empty() || near(usual, 0)) return std::nullopt;
  const auto all_odd = [&](auto holds) {
    return std::ranges::all_of(odd, [&](std::size_t i) { return holds(ratios[i] / usual); });
  };
  const double first = ratios[odd.front()] / usual;
  found.odd = origin_of(terms, odd);
  found.are_alike = all_odd([&](double ratio) { return near(ratio, first); });
  Cause cause = Cause::wrong_scale;
  if (all_odd([&](double ratio) { return near(ratio, 0); })) cause = Cause::dropped_terms;
  if (all_odd([&](double ratio) { return ratio > 1 && near(ratio, std::round(ratio)); }))
    cause = Cause::double_count;
  return StepCause{cause, Basis::recomputed, std::move(found)};
}

}  // namespace

std::optional<std::vector<double>> exact_weights(const std::vector<std::vector<double>>& terms,
                                                 std::span<const double> result, double tolerance) {
  if (std::ssize(result) < std::ssize(terms) + kSpareEquations) return std::nullopt;
  std::vector<double> all;
  for (const auto& term : terms) all.insert(all.end(), term.begin(), term.end());
  const auto fit = least_squares(std::move(all), result, kLargestTwinNoise * kLargestTwinNoise);
  return fit && std::sqrt(fit->misfit) <= tolerance ? std::optional(fit->weights) : std::nullopt;
}

std::optional<StepCause> terms_cause(const DiagnosisContext& context, Culprit& culprit) {
  const EndResult& gradient = culprit.end->result;
  const SharedParameter& parameter = context.parameter(gradient.name);
  const auto pair = context.gradients(parameter);
  if (gradient.limit > kCoarseNoise || parameter.reference.held.size() != 1) return std::nullopt;
  const Shape& shape = parameter.reference.first().shape;
  const double tolerance = gradient.limit * std::max(pair[0].size(), pair[1].size());
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    const PassTerms terms = terms_along(context, parameter, shape, dim, gradient.limit);
    const auto own = joined_margin(pair[0], shape, dim);
    const auto theirs = joined_margin(pair[1], shape, dim);
    if (own.empty() || theirs.empty() || distance(own, theirs) <= tolerance) continue;
    // Such as the sums over a vocabulary, which cancel: any weights near zero would fit them.
    if (distance(own, own, 0) <= 8 * tolerance) continue;
    if (context.step > 0) {
      const auto earlier =
          context.wholes(parameter, ShardSummary::Kind::gradient, context.step - 1);
      const auto stale = joined_margin(earlier[1], shape, dim);
      if (!stale.empty() && exact_weights({own, stale}, theirs, tolerance))
        return StepCause{Cause::double_count, Basis::recomputed, why::StaleGradient{}};
    }
    const auto wanted = exact_weights(terms.sums, own, tolerance);
    auto ratios = exact_weights(terms.sums, theirs, tolerance);
    if (!wanted || !ratios) continue;
    for (std::size_t i = 0; i < ratios->size(); ++i) (*ratios)[i] /= (*wanted)[i];
    return from_ratios(terms, *ratios);
  }
  return std::nullopt;
}

}  // namespace shardiff
