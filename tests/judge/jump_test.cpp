#include "judge/jump.hpp"

#include "../support.hpp"

namespace shardiff {
namespace {

// Two bf16 layers. The first one's output differs by `earlier`, and the second one's input as
// given.
Judgement after_gap(double difference, double factor, Phase phase = Phase::forward,
                    double earlier = 0, double rms = 1) {
  Judgement judgement;
  judgement.tensors = {{.name = "a/output",
                        .layer = "a",
                        .has_tokens = true,
                        .dtype = DType::bf16,
                        .relative_difference = earlier,
                        .suggested = Suggestion{}},
                       {.name = "b/input",
                        .layer = "b",
                        .phase = phase,
                        .is_result = false,
                        .has_tokens = true,
                        .dtype = DType::bf16,
                        .inherited = true,
                        .relative_difference = difference,
                        .rms = rms,
                        .factor = factor}};
  find_jump(judgement);
  return judgement;
}

}  // namespace

TEST_CASE("a few roundings between layers pass without a word") {
  const Judgement judgement = after_gap(0.01, 1.01);
  CHECK((!judgement.jump && judgement.notes.empty() && judgement.tensors.front().suggested));
}

TEST_CASE("growth that proves nothing is noted, and gets no tolerance") {
  const Judgement judgement = after_gap(0.05, 1);
  CHECK((!judgement.jump && !judgement.tensors.front().suggested));
  CHECK(judgement.notes.at(0).starts_with("Before b, in the forward pass"));
}

TEST_CASE("the same growth is a defect if it is all one factor") {
  CHECK(after_gap(0.05, 1.05).verdict == Verdict::defect);
  CHECK(after_gap(0.1, 1).verdict == Verdict::defect);
}

TEST_CASE("one rounding of subnormal numbers is a larger share of them") {
  CHECK(!after_gap(0.1, 1, Phase::backward, 0, 1e-39).jump);
  CHECK(after_gap(1, 1, Phase::backward, 0, 1e-39).jump);
}

TEST_CASE("a parameter's gradient that is all noise hides no later jump") {
  Judgement judgement;
  judgement.tensors = {{.name = "k/grad_bias", .layer = "k", .relative_difference = 1},
                       {.name = "norm/grad_output",
                        .layer = "norm",
                        .is_result = false,
                        .has_tokens = true,
                        .inherited = true,
                        .relative_difference = 0.5}};
  find_jump(judgement);
  CHECK(judgement.verdict == Verdict::defect);
}

TEST_CASE("a loss may turn rounding into a small factor on every gradient") {
  CHECK(!after_gap(0.1, 1.1, Phase::backward, 0.003).jump);
  CHECK(after_gap(0.5, 0.5, Phase::backward, 0.003).jump);
  CHECK(after_gap(0.1, 1.1, Phase::backward, 0).jump);
}

TEST_CASE("a final gradient may be all noise, but not a multiple") {
  CHECK(!after_gap(1, 0.5, Phase::update).jump);
  CHECK(after_gap(1, 2, Phase::update).jump.value_or(Jump{}).factor == 2);
}

}  // namespace shardiff
