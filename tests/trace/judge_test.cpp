// The judge of a step, on the graph of y = square(x W1) / 4 W2 with one thing changed.
#include "graph_builder.hpp"
#include "shardiff/trace/step_judgement.hpp"

namespace shardiff {
namespace {

enum Line : std::uint8_t { up = 1, squaring, scaling, down, summing, backward, averaging, copying };

struct Program {
  Index tensor_ranks = 1;
  Index data_ranks = 1;
  std::string middle = "gate";
  double divisor = 4;
  double backward_divisor = 2;
  double last_divisor = 1;  // of every gradient, after the backward pass
  double loss_scale = 1;
  bool reduces = true;
  bool trains_up = true;
  Index rank_with_other_divisor = -1;
  Index rank_that_loses_twin = -1;
  Index rank_with_other_weight = -1;

  void operator()(RankBuilder& on) const {
    using enum StepValue::Role;
    const Index shard = on.rank() % tensor_ranks;
    const Index share = on.rank() / tensor_ranks;
    const std::string seed = on.rank() == rank_with_other_weight ? "other" : "up";
    const Matrix w1 = transposed(rows_of(random_matrix(24, 12, seed), shard, tensor_ranks));
    const Matrix w2 = rows_of(random_matrix(24, 12, "down"), shard, tensor_ranks);
    const std::array starts{on.parameter("up.weight", w1), on.parameter("down.weight", w2)};

    const Index model = on.enter("", "Model");
    const Matrix x = on.value(input, rows_of(random_matrix(8, 12, "x"), share, data_ranks));
    const Index first = on.enter("up", "Linear");
    Matrix u = on.value(output, on.product(up, on.value(input, x), w1));
    on.leave();
    const Index second = on.enter(middle, "Gate");
    u = on.value(input, u);
    Matrix h = on.divide(scaling, on.times(squaring, u, u),
                         on.rank() == rank_with_other_divisor ? 4.00001 : divisor);
    h = on.value(output, on.rank() == rank_that_loses_twin ? on.lose_twin(h) : h);
    on.leave();
    const Index third = on.enter("down", "Linear");
    h = on.value(input, h);
    Matrix y = on.product(down, h, w2);
    y = on.value(output, tensor_ranks > 1 && reduces ? on.all_reduce(summing, y) : y);
    on.resume(model);
    y = on.value(output, on.times(copying, y, y));

    on.phase = StepNode::Phase::backward;
    on.resume(-1);
    Matrix g = on.divide(backward, y, 1 / loss_scale);
    on.resume(third);
    g = on.value(grad_output, g);
    const Matrix for_w2 = on.product(down, transposed(h), g);
    g = on.value(grad_input, on.product(down, g, transposed(w2)));
    on.resume(second);
    g = on.times(squaring, on.value(grad_output, g), u);
    g = on.value(grad_input, on.divide(backward, g, backward_divisor));
    on.resume(first);
    const Matrix for_w1 = on.product(up, transposed(x), on.value(grad_output, g));

    on.phase = StepNode::Phase::after_backward;
    on.resume(-1);
    const auto settled = [&](const Matrix& own) {
      const Matrix sum = data_ranks > 1 && reduces ? on.all_reduce(averaging, own) : own;
      return last_divisor == 1 ? sum : on.divide(copying, sum, last_divisor);
    };
    if (trains_up) on.gradient(starts[0], w1, for_w1, settled(for_w1));
    on.gradient(starts[1], w2, for_w2, settled(for_w2));
  }
};

StepJudgement judged(const Program& candidate, const Program& reference = {}) {
  StepGraph ranks = build_graph(candidate.tensor_ranks * candidate.data_ranks, candidate);
  StepGraph whole = build_graph(1, reference);
  return judge_steps(whole, ranks);
}

StepFault fault_of(const Program& candidate, const Program& reference = {}) {
  const StepJudgement judgement = judged(candidate, reference);
  CHECK(judgement.verdict == Verdict::defect);
  return judgement.fault.value_or(StepFault{.verdict = Verdict::identical});
}

Index line_of(const StepFault& fault, std::size_t side = kCandidate) {
  const auto frames = fault.source.value_or(FaultSource{}).frames[side];
  return frames.empty() ? 0 : frames.front().line;
}

bool has_cause(const StepFault& fault, Cause cause) {
  return fault.cause && fault.cause->cause == cause;
}

}  // namespace

TEST_CASE("a step that is sharded correctly passes, and all of it counts as compared") {
  for (const Program& program : {Program{}, {.tensor_ranks = 2}, {.data_ranks = 2}}) {
    const StepJudgement judgement = judged(program);
    CHECK(is_pass(judgement.verdict));
    CHECK(judgement.gradients.compared == 2);
    CHECK(judgement.modules.compared == 4);
    CHECK(judgement.sensitivity < 1e-9);
  }
}

TEST_CASE("another divisor is placed at its operator, on both sides") {
  const StepFault fault = fault_of({.tensor_ranks = 2, .divisor = 5});
  CHECK(fault.place == in_module("gate"));
  CHECK(fault.class_name == "Gate");
  CHECK(fault.pass == StepPass::forward);
  CHECK(has_cause(fault, Cause::wrong_scale));
  CHECK(std::abs(fault.factor.value_or(0) - 0.8) < 1e-12);
  CHECK(line_of(fault) == scaling);
  CHECK(line_of(fault, kReference) == scaling);
}

TEST_CASE("one rank's tiny fault is placed before the collective that spreads it") {
  const StepFault fault = fault_of({.tensor_ranks = 2, .rank_with_other_divisor = 1});
  CHECK(fault.place == in_module("gate"));
  CHECK(fault.ranks == std::vector<Index>{1});
  CHECK(line_of(fault) == scaling);
}

TEST_CASE("a fault in a backward pass has that pass's line") {
  const StepFault fault = fault_of({.data_ranks = 2, .backward_divisor = 3});
  CHECK(fault.place == in_module("gate"));
  CHECK(fault.pass == StepPass::backward);
  CHECK(line_of(fault) == backward);
}

TEST_CASE("a missing all-reduce belongs to its layer, and has the line of the first use") {
  const StepFault fault = fault_of({.tensor_ranks = 2, .reduces = false});
  CHECK(fault.place == in_module("down"));
  CHECK(has_cause(fault, Cause::missing_reduction));
  CHECK(line_of(fault) == copying);
}

TEST_CASE("gradients that are never summed are a missing reduction") {
  CHECK(has_cause(fault_of({.data_ranks = 2, .reduces = false}), Cause::missing_reduction));
}

TEST_CASE("a factor after the backward pass has its own line, and is no layer's fault") {
  const StepFault fault = fault_of({.data_ranks = 2, .last_divisor = 3});
  CHECK(fault.place.kind != Place::Kind::module);
  CHECK(has_cause(fault, Cause::wrong_scale));
  CHECK(line_of(fault) == copying);
}

TEST_CASE("a scaled loss passes if the gradients make up for it") {
  CHECK(is_pass(judged({.data_ranks = 2, .last_divisor = 8, .loss_scale = 8}).verdict));
  CHECK(fault_of({.data_ranks = 2, .loss_scale = 1.5}).place.kind == Place::Kind::loss);
}

TEST_CASE("a replica that starts elsewhere is found before anything runs") {
  const StepFault fault = fault_of({.data_ranks = 2, .rank_with_other_weight = 1});
  CHECK(fault.pass == StepPass::start);
  CHECK(fault.ranks == std::vector<Index>{1});
  CHECK(has_cause(fault, Cause::replicas_disagree));
}

TEST_CASE("a module may be called loss, clip or model") {
  for (const char* name : {"loss", "clip", "model"}) {
    const StepFault fault =
        fault_of({.tensor_ranks = 2, .middle = name, .divisor = 5}, {.middle = name});
    CHECK(fault.place == in_module(name));
    CHECK(has_cause(fault, Cause::wrong_scale));
  }
}

TEST_CASE("a twin that one rank loses widens the limits after it, and hides no larger fault") {
  const StepJudgement judgement = judged({.tensor_ranks = 2, .rank_that_loses_twin = 1});
  CHECK(is_pass(judgement.verdict));
  CHECK(judgement.lost_twins.size() == 1);
  CHECK(judgement.sensitivity > 1e-8);
  CHECK(judgement.sensitivity < 1e-5);
  CHECK(line_of(fault_of({.tensor_ranks = 2, .divisor = 4.01, .rank_that_loses_twin = 1})) ==
        scaling);
}

TEST_CASE("a gradient on one side only never passes") {
  CHECK(!is_pass(judged({.trains_up = false}).verdict));
  CHECK(!is_pass(judged({}, {.trains_up = false}).verdict));
}

TEST_CASE("gradients that are zero on both sides are no evidence") {
  CHECK(judged({.loss_scale = 0}, {.loss_scale = 0}).verdict == Verdict::inconclusive);
}

}  // namespace shardiff
