#include "shardiff/diagnose/jump.hpp"

#include "../support.hpp"

namespace shardiff {
namespace {

// Two bf16 layers. The first one's output differs by `earlier`, and the second one's input as
// given.
Judgement after_gap(double difference, double factor, Phase phase = Phase::forward,
                    double earlier = 0) {
  Judgement judgement;
  judgement.tensors = {{.name = "a/output",
                        .stage = "a",
                        .has_tokens = true,
                        .dtype = DType::bf16,
                        .relative_difference = earlier,
                        .suggested = Suggestion{}},
                       {.name = "b/input",
                        .stage = "b",
                        .phase = phase,
                        .is_result = false,
                        .dtype = DType::bf16,
                        .inherited = true,
                        .relative_difference = difference,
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
