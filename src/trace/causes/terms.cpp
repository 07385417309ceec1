// Fits a weight to what each backward pass on each rank added to a gradient: once for the ranks'
// final gradient, and once for the reference's. The two sets of weights should be the same.
#include <fmt/format.h>

#include <cmath>

#include "hypotheses.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "slices.hpp"
#include "weights.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kMostFittedTerms = 256;

struct PassTerms {
  std::vector<std::vector<double>> sums;
  std::vector<std::pair<Index, Index>> origins;  // the rank, and which of its backward passes
};

// Replicas bring the same terms, and count once. Nothing if some rank cuts this dimension.
PassTerms terms_along(const Scene& scene, const SharedParameter& parameter, const Shape& shape,
                      std::size_t dim, double limit) {
  PassTerms terms;
  std::map<Index, Index> passes;
  const Strings& names = parameter.candidate.held.front().piece->names;
  for (const auto& term : scene.matcher.candidate.terms) {
    if (term.step != scene.step || term.name != names.front()) continue;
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

// "micro-batch 1", "rank 1", or "micro-batch 2 of rank 0".
std::string origins_text(const PassTerms& terms, const std::vector<std::size_t>& chosen) {
  std::array<std::set<Index>, 2> all;
  std::array<std::set<Index>, 2> own;
  const auto add = [&](std::size_t term, auto& sets) {
    sets[0].insert(terms.origins[term].first);
    sets[1].insert(terms.origins[term].second);
  };
  for (std::size_t term = 0; term < terms.origins.size(); ++term) add(term, all);
  for (const std::size_t term : chosen) add(term, own);
  std::string ranks = runs_text("rank", own[0], 0);
  if (own[1] == all[1]) return ranks;
  const std::string passes = runs_text("micro-batch", own[1], 0);
  return own[0] == all[0] ? passes : fmt::format("{} of {}", passes, ranks);
}

std::optional<Finding> from_ratios(const PassTerms& terms, const std::vector<double>& ratios) {
  const auto near = [](double a, double b) {
    return std::abs(a - b) <= kSameWeight * std::max(std::abs(b), 1.0);
  };
  // A factor on all of them may be a loss scale, or a second fault.
  double usual = ratios.back();
  for (const double ratio : ratios) {
    if (near(usual, 0) || near(ratio, 1)) usual = ratio;
  }
  std::vector<std::size_t> odd;
  Strings weights;
  for (std::size_t i = 0; i < ratios.size(); ++i) {
    if (near(ratios[i], usual)) continue;
    odd.push_back(i);
    weights.push_back(fmt::format("{:.6g} for {}", ratios[i] / usual, origins_text(terms, {i})));
  }
  if (odd.empty() || near(usual, 0)) return std::nullopt;
  const auto all_odd = [&](auto holds) {
    return std::ranges::all_of(odd, [&](std::size_t i) { return holds(ratios[i] / usual); });
  };
  const double first = ratios[odd.front()] / usual;
  if (all_odd([&](double ratio) { return near(ratio, 0); }))
    return Finding{Cause::dropped_terms,
                   fmt::format("it lacks what {} added", origins_text(terms, odd)),
                   {},
                   "Add each micro-batch's and rank's gradient to the sum. Look for a zero_grad(), "
                   "an assignment or a kernel that overwrites it."};
  const bool are_alike = all_odd([&](double ratio) { return near(ratio, first); });
  const std::string evidence =
      are_alike ? fmt::format("what {} added counts {:.6g} times, and the rest once",
                              origins_text(terms, odd), first)
                : "its terms have the wrong weights: " + listed(weights, 4);
  if (all_odd([&](double ratio) { return ratio > 1 && near(ratio, std::round(ratio)); }))
    return Finding{Cause::double_count,
                   evidence,
                   {{"factor", first}},
                   "Reduce each backward pass's own gradient, or the sum once after the last pass. "
                   "Reducing the running sum every time counts the earlier passes again."};
  return Finding{Cause::wrong_scale,
                 evidence,
                 {{"factor", first}},
                 "Scale each micro-batch's gradient once, and not the running sum."};
}

}  // namespace

std::optional<Finding> terms_cause(const Scene& scene, const EndResult& gradient) {
  const SharedParameter& parameter = scene.parameter(gradient.name);
  const auto pair = scene.wholes(parameter, EndPiece::Kind::gradient, scene.step);
  if (gradient.limit > kCoarseNoise || parameter.reference.held.size() != 1) return std::nullopt;
  const Shape& shape = parameter.reference.held.front().piece->shape;
  const double tolerance = gradient.limit * std::max(pair[0].size(), pair[1].size());
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    const PassTerms terms = terms_along(scene, parameter, shape, dim, gradient.limit);
    const auto own = joined_margin(pair[0], shape, dim);
    const auto theirs = joined_margin(pair[1], shape, dim);
    if (own.empty() || theirs.empty() || distance(own, theirs) <= tolerance) continue;
    if (scene.step > 0) {
      const auto earlier = scene.wholes(parameter, EndPiece::Kind::gradient, scene.step - 1);
      const auto stale = joined_margin(earlier[1], shape, dim);
      if (!stale.empty() && exact_weights({own, stale}, theirs, tolerance))
        return Finding{Cause::double_count,
                       "it still holds the gradient of the step before",
                       {},
                       "Clear it after each step. zero_grad() clears only the optimizer's own "
                       "parameters, and no buffer that gradients are added up in."};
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
