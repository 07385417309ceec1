#include "shardiff/ops/clip/logged_norms.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "shardiff/backend/kernels.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

double logged_value(const std::string& text) {
  const auto value = to_real(text);
  if (!value || *value < 0) throw InputError("--norms: '{}' is not a norm", text);
  return *value;
}

struct PrintedDigits {
  Index decimals = 0;
  double error = 0;  // half of the last one
};

PrintedDigits digits_of(const std::string& text) {
  const std::string number = lower_case(trimmed(text));
  const auto exponent_at = std::min(number.find('e'), number.size());
  const auto point = number.find('.');
  if (point == std::string::npos) return {};
  const auto decimals = static_cast<Index>(exponent_at - point - 1);
  const Index exponent =
      exponent_at < number.size() ? to_integer(number.substr(exponent_at + 1)).value_or(0) : 0;
  return {decimals, std::pow(10.0, static_cast<double>(exponent - decimals)) / 2};
}

// How far printing may have moved the two apart. Python prints an exact 2 as 2.0, so one decimal
// counts as rounded only if both numbers have one, and they differ.
double printing_error(const LoggedNorms& norms, bool are_equal) {
  const PrintedDigits a = digits_of(norms.expected);
  const PrintedDigits b = digits_of(norms.actual);
  const Index fewest = a.decimals == 1 && b.decimals == 1 && !are_equal ? 1 : 2;
  return (a.decimals >= fewest ? a.error : 0) + (b.decimals >= fewest ? b.error : 0);
}

std::vector<Finding> counting_faults(double ratio, double limit, Index ranks, NormType type) {
  const double power = type == NormType::two ? 2 : 1;
  const auto near = [&](double candidate, double slack) {
    return std::abs((ratio / candidate) - 1) <= limit + slack;
  };
  std::vector<Finding> fits;
  const auto groups = possible_groups(ranks);
  for (const Index group : groups | std::views::drop(1) | std::views::reverse |
                               std::views::transform(&MeshAxis::size)) {
    const auto n = static_cast<double>(group);
    if (near(n, 0))
      fits.push_back({Cause::wrong_scale,
                      fmt::format("gradients were summed over {} ranks, not averaged", group),
                      {{"factor", n}}});
    if (near(1 / n, 0))
      fits.push_back({Cause::wrong_scale,
                      fmt::format("gradients were divided by {} once too often", group),
                      {{"factor", 1 / n}}});
    if (type == NormType::infinity) continue;
    if (near(std::pow(n, 1 / power), 0))
      fits.push_back(
          {Cause::double_count,
           fmt::format("every gradient was counted {} times, as by a sum over replicas", group),
           {{"times", n}}});
    // Shards are only about equal in size.
    if (near(std::pow(n, -1 / power), kUnevenShards))
      fits.push_back({Cause::missing_reduction,
                      fmt::format("the norm covers one of {} similar shards", group)});
  }
  const double share = (std::pow(ratio, power) - 1) / static_cast<double>(ranks - 1);
  if (type != NormType::infinity && ranks > 1 && share > 0 && share < 1 - (2 * limit)) {
    fits.push_back(
        {Cause::double_count,
         fmt::format("replicated gradients that carry {} of the total were counted on all {} ranks",
                     percent(share), ranks),
         {{"share", share}}});
  }
  if (ranks > 1 && ratio < 1 && fits.empty()) {
    fits.push_back(
        {Cause::missing_reduction, fmt::format("gradients that carry {} of the total were left out",
                                               percent(1 - std::pow(ratio, power)))});
  }
  return fits;
}

}  // namespace

NormsJudgement judge_logged_norms(const LoggedNorms& norms) {
  const double expected = logged_value(norms.expected);
  const double actual = logged_value(norms.actual);
  NormsJudgement judgement{.ratio = actual == expected ? 1 : actual / expected};
  if (!std::isfinite(expected) || !std::isfinite(actual)) {
    judgement.verdict = Verdict::overflow;
    judgement.candidates.push_back(
        {Cause::out_of_range, "a norm, its square or a gradient left its dtype's range"});
    return judgement;
  }
  // Each side may round a tensor's norm and the total, and the sum across ranks adds to that.
  const auto ranks = static_cast<double>(norms.ranks);
  const double casts = (4 + std::sqrt(ranks - 1)) * unit_roundoff(norms.dtype);
  const double sums =
      3 * kFp32Unit * std::sqrt(static_cast<double>(std::min(norms.elements, kClipChunk)) + ranks);
  const double printing = printing_error(norms, actual == expected);
  judgement.rounding_limit = casts + sums + (expected > 0 ? printing / expected : 0);
  // Gradients that are all zeros agree however they are counted.
  if (expected == 0 && actual == 0) {
    judgement.missing = {"Both norms are zero",
                         "Take them after the backward pass, and before zero_grad()."};
  } else if (printing > kWeakPass * expected &&
             std::abs(actual - expected) <= printing + ((casts + sums) * expected)) {
    judgement.missing = {"The norms have too few digits to show a fault",
                         "Log them with at least four significant digits."};
  }
  if (judgement.missing) {
    judgement.verdict = Verdict::inconclusive;
    return judgement;
  }
  if (actual == expected) return judgement;
  judgement.verdict = std::abs(judgement.ratio - 1) <= judgement.rounding_limit ? Verdict::rounding
                                                                                : Verdict::defect;
  if (judgement.verdict == Verdict::defect)
    judgement.candidates =
        counting_faults(judgement.ratio, judgement.rounding_limit, norms.ranks, norms.type);
  return judgement;
}

}  // namespace shardiff
