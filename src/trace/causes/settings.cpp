// The numbers that a module is set to, and the epsilon that a norm's rows show.
#include "hypotheses.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// So a float that is called `steps` is none.
bool is_epsilon(const std::string& setting) {
  const std::string last_word = setting.substr(setting.rfind('_') + 1);
  return last_word == "eps" || last_word == "epsilon";
}

// The values that each setting has in a module's calls, with their ranks.
std::map<std::string, std::map<double, std::set<Index>>> settings_of(const StepGraph& graph,
                                                                     const std::string& module) {
  std::map<std::string, std::map<double, std::set<Index>>> settings;
  for (const auto& call : graph.calls) {
    if (call.module != module) continue;
    for (const auto& [name, number] : call.settings) settings[name][number].insert(call.rank);
  }
  return settings;
}

std::optional<StepFault> settings_fault(const DiagnosisContext& context,
                                        const std::string& module) {
  auto theirs = settings_of(context.matcher.candidate, module);
  for (const auto& [name, own] : settings_of(context.matcher.reference, module)) {
    const double wanted = own.begin()->first;
    // Another implementation has its own word for it.
    const auto same =
        is_epsilon(name)
            ? std::ranges::find_if(theirs, [](const auto& each) { return is_epsilon(each.first); })
            : theirs.end();
    for (const auto& [number, ranks] :
         theirs.contains(name) || same == theirs.end() ? theirs[name] : same->second) {
      if (own.size() > 1 || std::abs(number - wanted) <= kSameSetting * std::abs(wanted)) continue;
      StepFault fault{in_module(module),
                      shown_name(module) + "/output",
                      StepPass::forward,
                      context.step + 1,
                      {ranks.begin(), ranks.end()}};
      fault.cause = {is_epsilon(name) ? Cause::wrong_epsilon : Cause::inputs_differ,
                     Basis::recomputed, why::OtherSetting{name, {number, wanted}}};
      return fault;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<StepCause> setting_cause(const DiagnosisContext& context, Culprit& culprit) {
  const Place& place = culprit.fault.place;
  const auto fault =
      place.kind == Place::Kind::module ? settings_fault(context, place.module) : std::nullopt;
  return fault ? fault->cause : std::nullopt;
}

std::optional<StepCause> set_epsilon_cause(const DiagnosisContext& context, Culprit& culprit) {
  auto cause = setting_cause(context, culprit);
  return cause && cause->cause == Cause::wrong_epsilon ? cause : std::nullopt;
}

std::optional<StepFault> fault_in_epsilons(const DiagnosisContext& context) {
  std::set<std::string> seen;
  for (const auto& call : context.matcher.reference.calls) {
    const auto has_epsilon = [](const auto& entry) { return is_epsilon(entry.first); };
    if (!seen.insert(call.module).second || std::ranges::none_of(call.settings, has_epsilon))
      continue;
    auto fault = settings_fault(context, call.module);
    if (fault && fault->cause && fault->cause->cause == Cause::wrong_epsilon) return fault;
  }
  return std::nullopt;
}

// With m a row's mean square, another epsilon multiplies it by f = sqrt((m + a) / (m + b)). So
// m (1 - f^2) = b f^2 - a, which is linear in a and b.
std::optional<StepCause> fitted_epsilon_cause(const DiagnosisContext& context, Culprit& culprit) {
  if (!culprit.value) return std::nullopt;
  const Index value = *culprit.value;
  const auto& values = context.matcher.reference.values;
  const StepValue& own = values[value];
  const Match& match = context.matcher.match_of(value);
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
  return StepCause{Cause::wrong_epsilon, Basis::recomputed,
                   why::FittedEpsilon{{(*fitted)[1], (*fitted)[0]}}};
}

}  // namespace shardiff
