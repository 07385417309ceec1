// An all-reduce's own hypotheses. Its terms are few and all known, so each gets a weight.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "formula.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/term_weights.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

// Each distinct output needs a fit of its own, which takes the cube of the number of ranks.
constexpr Index kMostOutputsFitted = 16;

std::optional<Diagnosis> reduced_within_groups(const Suspect& suspect) {
  const Index divisor = suspect.problem.formula_as<AllReduceFormula>().divisor(suspect.problem);
  return summed_within_groups(suspect, [&](const MeshAxis&) {
    return suspect.problem.with(&AllReduceFormula::given_divisor, divisor);
  });
}

std::optional<Diagnosis> reduced_in_narrow_type(const Suspect& suspect) {
  if (!suspect.split.summed) return std::nullopt;
  const bool mean = suspect.problem.formula_as<AllReduceFormula>().takes_mean;
  return reduced_narrowly(suspect, [&](const Arithmetic& arithmetic) {
    return fits_as_narrow_sum(suspect, arithmetic,
                              mean ? kLeftWithoutPartialsOfMean : kLeftWithoutPartials);
  });
}

// Each rank's weight in some elements of an output: 1 unless it clearly is not, and a whole number
// where it is near one. Empty if they are all alike, which is no rank's fault.
std::vector<double> rank_weights(const Suspect& suspect, const Tensor& output, Range elements) {
  const Problem& problem = suspect.problem;
  auto fit =
      fit_term_weights(problem.operands.at("input"),
                       problem.formula_as<AllReduceFormula>().divisor(problem), output, elements);
  if (!fit) return {};
  const auto [least, most] = std::ranges::minmax(fit->weights);
  // Where nothing is rounded the standard errors vanish, and the fit's own error remains.
  const double unit = unit_roundoff(suspect.strict.result);
  if (most - least <= (kWeightErrors * std::ranges::max(fit->errors)) + unit) return {};
  for (std::size_t rank = 0; rank < fit->weights.size(); ++rank) {
    double& weight = fit->weights[rank];
    if (std::abs(weight - 1) <= (kWeightErrors * fit->errors[rank]) + unit) weight = 1;
    if (std::round(weight) != 1 &&
        std::abs(weight - std::round(weight)) < count_distance(fit->errors[rank]))
      weight = std::round(weight);
  }
  return std::ranges::count(fit->weights, 1.0) == std::ssize(fit->weights) ? std::vector<double>{}
                                                                           : fit->weights;
}

// `where` ends the sentence.
Finding weights_as_finding(const std::vector<double>& weights, const std::string& where) {
  std::map<std::string, Strings> ranks_by_fate;
  for (std::size_t rank = 0; rank < weights.size(); ++rank) {
    const double weight = weights[rank];
    std::string fate = "multiplied by " + factor_text(weight);
    if (weight == 0) fate = "left out";
    if (weight > 1 && weight == std::round(weight))
      fate = weight == 2 ? "counted twice" : fmt::format("counted {} times", weight);
    if (weight != 1) ranks_by_fate[fate].push_back(std::to_string(rank));
  }
  Strings sentences;
  for (const auto& [fate, ranks] : ranks_by_fate)
    sentences.push_back(
        fmt::format(fmt::runtime(ranks.size() == 1 ? "rank {} is {}" : "ranks {} are {}"),
                    listed(ranks, 8), fate));
  const auto first = std::ranges::find_if(weights, [](double weight) { return weight != 1; });
  Cause cause =
      *first > 1 && *first == std::round(*first) ? Cause::double_count : Cause::wrong_scale;
  if (ranks_by_fate.contains("left out")) cause = Cause::missing_reduction;
  return {cause,
          listed(sentences, 4) + where,
          {{"rank", static_cast<double>(first - weights.begin())}, {"weight", *first}}};
}

Reference weighted_reference(const Suspect& suspect, const std::vector<double>& weights,
                             const Assumptions& assumptions) {
  return suspect.problem.with(&AllReduceFormula::weights, weights).reference("output", assumptions);
}

std::string on_rank(const Suspect& suspect, Index rank) {
  return suspect.held.replicas_agree() ? "" : fmt::format(", in the output of rank {}", rank);
}

std::optional<Diagnosis> miscounted_ranks(const Suspect& suspect) {
  const auto& copies = suspect.held.copies;
  if (std::ssize(copies) > kMostOutputsFitted) return std::nullopt;
  std::vector<std::vector<double>> weights;
  std::optional<Finding> finding;
  for (const auto& [rank, output] : copies) {
    weights.push_back(rank_weights(suspect, output, {0, output.size()}));
    if (!finding && !weights.back().empty())
      finding = weights_as_finding(weights.back(), on_rank(suspect, rank));
  }
  // A weight that is no count does not turn a pass into a fault.
  if (!finding || (suspect.failed.passes() && finding->cause == Cause::wrong_scale))
    return std::nullopt;
  return explained(suspect.fits_leniently([&](const Assumptions& assumptions) {
    Parts parts;
    for (std::size_t i = 0; i < copies.size(); ++i)
      parts.push_back({copies[i].tensor, weighted_reference(suspect, weights[i], assumptions)});
    return parts;
  }),
                   *finding);
}

// The run from an output's first wrong element to its last, if most of it is wrong and it is not
// all.
std::optional<Range> wrong_run(const Suspect& suspect, const Tensor& output) {
  const Outliers outliers =
      score(suspect.reference, {{output, suspect.strict}}, {.locate = true}).front().outliers;
  const auto& wrong = outliers.cols;
  const Index begin = std::ranges::find(wrong, true) - wrong.begin();
  const auto last = std::ranges::find(wrong.rbegin(), wrong.rend(), true);
  const Index size = (wrong.rend() - last) - begin;
  const bool is_slice =
      size >= kFewestToFit && 2 * outliers.count > size && size + kFewestToSearch <= output.size();
  return is_slice ? std::optional(Range{begin, size}) : std::nullopt;
}

// A part of the buffer that was read before a term arrived, or was never written.
std::optional<Diagnosis> stale_slice(const Suspect& suspect) {
  const auto copy = std::ranges::find_if(suspect.held.copies, [&](const Joined::Copy& each) {
    return !suspect.fits({{each.tensor, suspect.reference}}, suspect.strict);
  });
  const auto run =
      copy == suspect.held.copies.end() ? std::nullopt : wrong_run(suspect, copy->tensor);
  if (!run) return std::nullopt;
  const Tensor values = slice(copy->tensor.flattened(), 0, *run);
  const std::string where = fmt::format("elements {} to {}", run->begin, run->end() - 1);
  const auto weights = rank_weights(suspect, copy->tensor, *run);
  if (weights.empty() && is_blank(values))
    return Diagnosis{.score = suspect.failed,
                     .observation = where + " are zeros, as if they were never written"};
  if (weights.empty())
    return Diagnosis{
        .score = suspect.failed,
        .observation =
            where + " are one slice whose values come from elsewhere, such as an earlier call"};
  Finding finding =
      weights_as_finding(weights, fmt::format(" in {}{}", where, on_rank(suspect, copy->rank)));
  const auto score = suspect.fits_leniently([&](const Assumptions& assumptions) {
    return Parts{{values, sliced(weighted_reference(suspect, weights, assumptions), 0, *run)}};
  });
  if (!score)
    return Diagnosis{
        .score = suspect.failed,
        .observation = finding.evidence +
                       ", with other values in its place, such as those of an earlier call"};
  finding.fit.insert(
      {{"first", static_cast<double>(run->begin)}, {"elements", static_cast<double>(run->size)}});
  finding.remedy =
      "Only a slice is wrong. Wait for the work that fills the buffer before the all-reduce, and "
      "for the all-reduce before reading it. Check the last bucket's or chunk's bounds.";
  return explained(score, finding);
}

Finding why_orders_differ(const Side& sharded, const Role& /*result*/,
                          const TensorJudgement& tensor) {
  return {Cause::reduction_order, fmt::format("the {} ranks' terms are added in another order, or "
                                              "with other roundings to {} between them",
                                              sharded.rank_count, name_of(tensor.sharded_dtype))};
}

}  // namespace

const Hypotheses& AllReduceFormula::hypotheses() const {
  static const Hypotheses ordered{
      .correct_forms = {measured_partial_sums, mixed_dtypes},
      .faults = {kOutOfRange,
                 {reduced_within_groups, Cause::missing_reduction, Predicts::values},
                 {miscounted_ranks, {}, Predicts::values},
                 kOneRankMiscounted,
                 kMisplacedShards,
                 kRoundedOperands,
                 kWrongScale,
                 {stale_slice, {}, Predicts::values},
                 {reduced_in_narrow_type, Cause::low_precision_reduction, Predicts::noise},
                 kNarrowAccumulator,
                 kNoisyOperands},
      .hidden = {miscounted_ranks, one_rank_miscounted},
      .why_bits_differ = why_orders_differ};
  return ordered;
}

}  // namespace shardiff
