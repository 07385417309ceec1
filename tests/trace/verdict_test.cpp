#include "trace/verdict.hpp"

#include "../support.hpp"

namespace shardiff {
namespace {

Verdict decided(StepJudgement judgement, const JudgeOptions& options = {}) {
  decide(judgement, options);
  return judgement.verdict;
}

StepFault lost_precision() {
  StepFault fault{.verdict = Verdict::precision_loss};
  fault.cause = {Cause::low_precision_reduction, Basis::recomputed, why::LostPrecision{}};
  return fault;
}

}  // namespace

TEST_CASE("a step is identical only if every end result is") {
  CHECK(decided({.results = {{}, {}}}) == Verdict::identical);
  CHECK(decided({.results = {{}, {.verdict = Verdict::rounding}}}) == Verdict::rounding);
}

TEST_CASE("a step with anything untested does not pass") {
  CHECK(decided({.gradients = {1, 2}}) == Verdict::inconclusive);
  CHECK(decided({.updates = {0, 2}}) == Verdict::inconclusive);
  CHECK(decided({.has_empty_step = true}) == Verdict::inconclusive);
  CHECK(decided({.gaps = {gap::OtherData{1}}}) == Verdict::inconclusive);
}

TEST_CASE("a fault stands, whatever else is missing") {
  CHECK(decided({.fault = StepFault{}, .gaps = {gap::OtherData{2}}}) == Verdict::defect);
}

TEST_CASE("an allowed loss of precision passes, unless it leaves an end result untested") {
  JudgeOptions options;
  options.allow = {{Cause::low_precision_reduction}};
  CHECK(decided({.fault = lost_precision()}) == Verdict::precision_loss);
  CHECK(decided({.fault = lost_precision()}, options) == Verdict::rounding);
  CHECK(decided({.fault = lost_precision(), .results = {{.verdict = Verdict::precision_loss}}},
                options) == Verdict::inconclusive);
}

}  // namespace shardiff
