#include "shardiff/study/planned_case.hpp"

#include <algorithm>

#include "shardiff/numeric/error.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/privacy.hpp"
#include "shardiff/report/report.hpp"
#include "shardiff/study/run.hpp"

namespace shardiff {
namespace {

Report failure_report(const Json& settings, Outcome verdict, int status,
                      const std::string& message) {
  Report report = new_report("run", settings, {});
  report.verdict = verdict;
  report.status = status;
  report.body = NotRunBody{public_text(message)};
  return report;
}

}  // namespace

Report run_planned_case(const Plan& plan, Index number, const Json& overrides) {
  const Json settings = overlaid(plan.settings(number), overrides);
  Report report;
  try {
    if (parse_case(settings)[kCollective] != Collective::in_process)
      throw InputError(
          "--collective runs one case at a time: leave it out, or use run CONFIG --case N");
    report = run_case(settings, {.brief = true});
  } catch (const Unsupported& error) {
    report = failure_report(settings, Outcome::unsupported, 0, error.what());
  } catch (const BackendError& error) {
    report = failure_report(settings, Outcome::error, 3, error.what());
  } catch (const Error& error) {
    report = failure_report(settings, Outcome::error, 2, error.what());
  } catch (const std::bad_alloc&) {
    report = failure_report(settings, Outcome::error, 2, "out of memory");
  }
  report.number = number;
  report.point = with_public_paths(plan.point(number));
  return report;
}

std::vector<Case> sampled_cases(const Plan& plan) {
  // A misspelt value should stop a sweep at once. A spread of cases meets each value of a list.
  constexpr Index kMostChecked = 500;
  std::vector<Case> cases;
  for (Index i = 0; i < std::min(plan.size(), kMostChecked); ++i) {
    const Index number =
        plan.size() <= kMostChecked ? i : RandomStream(0, "plan").below(plan.size(), i);
    std::ignore = find_operator(cases.emplace_back(parse_case(plan.settings(number)))[kOp]);
  }
  return cases;
}

}  // namespace shardiff
