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

TEST_CASE("a result that was tested too coarsely passes only if that is accepted") {
  const StepJudgement coarse{.has_twins = true, .results = {{.tested = {{0.05, 0.01}}}}};
  CHECK(decided(coarse) == Verdict::inconclusive);
  for (const auto& [sensitivity, verdict] :
       {std::pair{0.05, Verdict::identical}, {0.01, Verdict::inconclusive}}) {
    StepJudgement judgement = coarse;
    decide(judgement, {}, sensitivity);
    CHECK(judgement.verdict == verdict);
  }
}

TEST_CASE("a wide limit does not weaken a result whose two sides are near") {
  StepJudgement judgement{.has_twins = true, .results = {{.tested = {{0.05, 1e-6}}}}};
  decide(judgement, {});
  CHECK(judgement.verdict == Verdict::identical);
  CHECK(judgement.sensitivity == 1e-3);
}

TEST_CASE("allowing eager code excuses nothing else") {
  JudgeOptions options;
  options.allow = {kAllowEager};
  CHECK(decided({.gaps = {gap::RanEagerly{kCandidate}}}, options) == Verdict::identical);
  CHECK(decided({.gaps = {gap::RanEagerly{kCandidate}, gap::OtherNorm{}}}, options) ==
        Verdict::inconclusive);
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
