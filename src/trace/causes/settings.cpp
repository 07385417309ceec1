// The numbers that a module is set to, and the epsilon that a norm's rows show.
#include <fmt/format.h>

#include "hypotheses.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"
#include "weights.hpp"

namespace shardiff {
namespace {

constexpr std::string_view kSameEpsilon = "Use the same epsilon on both sides.";

// The values that each setting has in a module's calls, with their ranks.
std::map<std::string, std::map<double, std::set<Index>>> settings_of(const Steps& steps,
                                                                     const std::string& module) {
  std::map<std::string, std::map<double, std::set<Index>>> settings;
  for (const auto& call : steps.calls) {
    if (shown_name(call.module) != module) continue;
    for (const auto& [name, number] : call.settings) settings[name][number].insert(call.rank);
  }
  return settings;
}

}  // namespace

std::optional<StepFault> settings_fault(const Scene& scene, const std::string& module) {
  auto theirs = settings_of(scene.matcher.candidate, module);
  for (const auto& [name, own] : settings_of(scene.matcher.reference, module)) {
    const double wanted = own.begin()->first;
    for (const auto& [number, ranks] : theirs[name]) {
      if (own.size() > 1 || std::abs(number - wanted) <= kSameSetting * std::abs(wanted)) continue;
      StepFault fault{
          {module, module + "/output", "forward", scene.step + 1, {ranks.begin(), ranks.end()}}};
      fault.cause = {
          is_epsilon(name) ? Cause::wrong_epsilon : Cause::inputs_differ,
          fmt::format("its {} is {:.7g}, and the reference's is {:.7g}", name, number, wanted),
          {{is_epsilon(name) ? "eps" : name, number}},
          std::string(is_epsilon(name)
                          ? kSameEpsilon
                          : "Build both models from the same configuration, and put them "
                            "in the same mode.")};
      return fault;
    }
  }
  return std::nullopt;
}

// With m a row's mean square, another epsilon multiplies it by f = sqrt((m + a) / (m + b)). So
// m (1 - f^2) = b f^2 - a, which is linear in a and b.
std::optional<Finding> epsilon_cause(const Scene& scene, Index value) {
  const auto& values = scene.matcher.reference.values;
  const StepValue& own = values[value];
  const Match& match = scene.matcher.match_of(value);
  const auto input = std::ranges::find(values, own.call, &StepValue::call);
  if (own.role != StepValue::Role::output || !match.has_all_rows() || !match.is_uneven() ||
      input->role != StepValue::Role::input || input->shape != own.shape)
    return std::nullopt;
  std::vector<std::vector<double>> terms(2);
  std::vector<double> result;
  double size = 0;
  for (std::size_t row = 0; row < own.rows.size(); ++row) {
    const double mean_square = input->rows[row].totals.squares / static_cast<double>(own.width());
    const double squared = square(match.factors[row]);
    if (mean_square == 0) continue;
    terms[0].push_back(-1);
    terms[1].push_back(squared);
    result.push_back(mean_square * (1 - squared));
    size += square(mean_square);
  }
  const auto fitted = exact_weights(terms, result, match.limit * std::sqrt(size));
  if (!fitted || !((*fitted)[1] > -kTwinLimit) || !((*fitted)[0] > -kTwinLimit) ||
      match.limit > kLargestTwinNoise)
    return std::nullopt;
  return Finding{Cause::wrong_epsilon,
                 fmt::format("its rows are normalised with an epsilon of {:.2g}, and the "
                             "reference's with {:.2g}",
                             (*fitted)[1], (*fitted)[0]),
                 {{"eps", (*fitted)[1]}},
                 std::string(kSameEpsilon)};
}

}  // namespace shardiff
