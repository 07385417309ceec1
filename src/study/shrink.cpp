#include <algorithm>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/progress.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/report/command_line.hpp"
#include "shardiff/report/outcome.hpp"
#include "shardiff/study/run.hpp"

namespace shardiff {
namespace {

// The verdict and the first cause must stay, or the small case would show another problem.
struct Failure {
  int status;
  Outcome verdict;
  std::string cause;
  bool operator==(const Failure&) const = default;
};

Failure failure_of(const Report& report) {
  const bool has_cause = is_bad(report.verdict) && !report.causes.empty();
  return {exit_status(report), report.verdict, has_cause ? report.causes.front().name : ""};
}

bool fails_alike(const Json& settings, const Failure& failure) {
  try {
    return failure_of(run_case(overlaid(settings, {{"remedies", "never"}}), {.brief = true})) ==
           failure;
  } catch (const InputError&) {
    return false;  // sizes that do not go together
  } catch (const Unsupported&) {
    return false;
  }
}

}  // namespace

Report shrink(const Report& report, const Json& given, const RunRequest& request) {
  if (exit_status(report) == 0)
    throw InputError(
        "--shrink needs a case that fails, and this one passes. Try --fail-on tolerance or "
        "--fail-on bits");
  if (report.config.contains("inputs") || report.config["collective"] != "in-process") {
    throw InputError(
        "--shrink changes sizes and ranks, so it cannot take --inputs or --collective");
  }
  Json settings = overlaid(given, overlaid(report.config, {{"trials", 1}}));
  // A setting with no default that was not given follows from the sizes, and must go on doing so.
  for (const AnyOption* option : all_options()) {
    const std::string key(option->key);
    if (!given.contains(key) && option->json(option->fallback).is_null()) settings.erase(key);
  }
  if (const auto& trials = std::get<JudgedBody>(report.body).trials) {
    settings["seed"] = settings["fail-on"] == "tolerance"
                           ? trials->failing_seed.value_or(trials->reported_seed)
                           : trials->reported_seed;
  }
  const Failure failure = failure_of(run_case(settings, {.brief = true}));
  const Progress progress;
  Index runs = 0;
  for (bool smaller = true; smaller;) {
    smaller = false;
    for (const AnyOption* option : find_operator(settings["op"]).runnable().sizes) {
      const std::string key(option->key);
      const Index size = settings[key];
      // Powers of two from below, since failing is not monotonic in size, then small steps.
      std::vector<Index> candidates;
      for (Index candidate = 1; candidate < size; candidate *= 2) candidates.push_back(candidate);
      for (Index step = size / 4; step > 0; step /= 2) candidates.push_back(size - step);
      const auto found = std::ranges::find_if(candidates, [&](Index candidate) {
        ++runs;
        progress.update("shrinking: run", runs, runs);
        return fails_alike(overlaid(settings, {{key, candidate}}), failure);
      });
      if (found == candidates.end()) continue;
      settings[key] = *found;
      smaller = true;
    }
  }
  Report smallest = run_case(settings, request);
  std::get<JudgedBody>(smallest.body).shrunk = {report.problem, runs,
                                                reproducing_command(smallest)};
  return smallest;
}

}  // namespace shardiff
