// What a pass claims: that the evidence was there, that no allowance hid a fault, and its power.
#include "cases.hpp"

namespace shardiff {
namespace {

const TensorJudgement& tensor_in(const Judgement& judgement, const std::string& name) {
  return *std::ranges::find(judgement.tensors, name, &TensorJudgement::name);
}

Diagnosis output_error(const Judgement& judgement) {
  return tensor_in(judgement, "output").sharded.value_or(Diagnosis{});
}

const Finding* cause_in(const Judgement& judgement, Cause cause) {
  const auto found =
      std::ranges::find(judgement.causes, cause, [](const Finding& c) { return c.cause; });
  return found == judgement.causes.end() ? nullptr : &*found;
}

// The operands that the settings draw, with one replaced.
TensorMap operands_with(const std::string& settings, const std::string& name,
                        const Tensor& tensor) {
  TensorMap operands = evidence_of(settings).full;
  operands[name] = tensor;
  return operands;
}

// The ranks compute correctly, from an input that is not the unsharded side's.
Judgement with_other_input(const std::string& settings,
                           const std::function<float(Index at, float value)>& change) {
  Evidence evidence = evidence_of(settings);
  TensorMap operands = evidence.full;
  const Tensor input = operands.at("input");
  operands["input"] = by_position(input.dtype(), input.shape(), [&](Index at) {
    return change(at, static_cast<float>(input.at(at)));
  });
  evidence.ranks = evidence_of(settings, operands).ranks;
  return judge(evidence, {}, false);
}

}  // namespace

TEST_CASE("results that cannot be judged are inconclusive, unless another is at fault") {
  for (const char* op : {"row-linear", "column-linear", "layernorm", "rmsnorm"}) {
    const std::string settings = fmt::format("op={} tokens=8 in=64 out=32 hidden=64", op);
    const Tensor input = by_position(DType::bf16, {8, 64}, [](Index at) {
      return at == 0 ? NAN : static_cast<float>((at * at) % 17) / 7;
    });
    const TensorMap operands = operands_with(settings, "input", input);
    INFO(op);
    const Judgement judgement = judge(evidence_of(settings, operands), {}, false);
    CHECK(judgement.verdict == Verdict::inconclusive);
    CHECK(judgement.missing.size() == 1);
    CHECK_FALSE(tensor_in(judgement, "output").suggested);
    CHECK(outcome_of(evidence_of(settings + " inject=wrong-scale=2", operands)) ==
          "defect wrong-scale");
  }
}

TEST_CASE("an operand with a factor, a shift or a blank region is not inherited") {
  for (const char* dtype : {"fp32", "fp16", "bf16", "e4m3", "e5m2"}) {
    const std::string settings = fmt::format("op=row-linear dtype={} out=32", dtype);
    const float small = is_fp8(parse_dtype(dtype)) ? 0.5F : 0.015F;
    const auto fit = [&](const char* key, const std::function<float(Index, float)>& change) {
      const Judgement judgement = with_other_input(settings, change);
      REQUIRE(outcome_of(judgement) == "defect inputs-differ");
      CHECK_FALSE(tensor_in(judgement, "output").suggested);
      return cause_in(judgement, Cause::inputs_differ)->fit.at(key);
    };
    INFO(dtype);
    CHECK(std::abs(fit("factor", [=](Index, float v) { return v * (1 - small); }) - 1 + small) <
          small / 10);
    CHECK(std::abs(fit("shift", [=](Index, float v) { return v + small; }) - small) < small / 5);
    CHECK(fit("factor", [](Index at, float v) { return at % 512 < 128 ? 0 : v; }) == 0);
    CHECK(fit("factor", [](Index at, float v) { return at / 512 == 9 ? 2 * v : v; }) == 2);
  }
}

TEST_CASE("an operand whose roundings scatter is inherited") {
  const Tensor noise = normal(DType::fp32, {64, 512}, "noise", 0.004F, 1);
  const Judgement judgement = with_other_input("op=row-linear out=32", [&](Index at, float v) {
    return v * static_cast<float>(noise.at(at));
  });
  CHECK(judgement.verdict == Verdict::rounding);
  CHECK(cause_in(judgement, Cause::inherited) != nullptr);
}

TEST_CASE("one rank's factor is not taken for slices that the other ranks do not show") {
  for (const char* name : {"output", "grad_weight"}) {
    for (const float factor : {0.99F, 1.03F}) {
      Evidence evidence = evidence_of("op=column-linear ranks=8 in=128 out=64");
      change_on_ranks(evidence, name,
                      [=](Index rank, Index, float v) { return rank == 5 ? v * factor : v; });
      const Judgement judgement = judge(evidence, {}, false);
      INFO(name << ' ' << factor);
      REQUIRE(outcome_of(judgement) == "defect wrong-scale");
      CHECK(cause_in(judgement, Cause::wrong_scale)->fit.at("rank") == 5);
    }
  }
}

TEST_CASE("partial sums in 16 bits are named, with their number") {
  const std::string settings = "op=column-linear tokens=32 in=1024 out=64 backend=sim:a100 ";
  const Judgement narrow =
      judge(evidence_of(settings + "sharded.split-k=16 split-scheme=output-type"), {}, false);
  const Finding* cause = cause_in(narrow, Cause::narrow_partials);
  REQUIRE(cause != nullptr);
  CHECK(narrow.verdict == Verdict::rounding);
  CHECK(cause->side == "sharded");
  CHECK(cause->fit.at("slices") == 16);
  CHECK(cause->rests_on() == Basis::recomputed);
  const Judgement wide = judge(evidence_of(settings + "sharded.split-k=16"), {}, false);
  CHECK(cause_in(wide, Cause::narrow_partials) == nullptr);
  CHECK_FALSE(output_error(wide).strict);
}

TEST_CASE("a scale error of the stated power is found") {
  for (const char* op : {"column-linear", "rmsnorm", "layernorm"}) {
    for (const char* dtype : {"fp32", "fp16", "bf16"}) {
      for (const Index seed : {1, 2, 3}) {
        const std::string sizes =
            fmt::format("op={} tokens=32 in=128 out=128 hidden=256 seed={} dtype=", op, seed);
        Evidence evidence = evidence_of(sizes + dtype);
        const double power = output_error(judge(evidence, {}, false)).score.power.whole;
        TensorMap operands;
        for (const auto& [name, tensor] : evidence.full)
          operands[name] = converted(tensor, DType::fp32);
        const Evidence wide = evidence_of(sizes + "fp32", operands);
        for (std::size_t rank = 0; rank < wide.ranks.size(); ++rank) {
          evidence.ranks[rank]["output"] = scaled(
              wide.ranks[rank].at("output"), static_cast<float>(1 + power), parse_dtype(dtype));
        }
        INFO(sizes << dtype << ' ' << power);
        CHECK(power < 2e-3);
        CHECK(judge(evidence, {}, false).verdict == Verdict::defect);
      }
    }
  }
}

TEST_CASE("subnormal gradients raise no alarm") {
  for (const char* op : {"row-linear", "layernorm", "rmsnorm"}) {
    for (const auto& [dtype, size] :
         {std::pair{"fp32", 1e-41F}, {"bf16", 1e-39F}, {"fp16", 1e-6F}}) {
      const Tensor gradient = normal(parse_dtype(dtype), {16, 64}, "gradient", size);
      const std::string settings =
          fmt::format("op={} dtype={} tokens=16 in=64 out=64 hidden=64 scale=0.05", op, dtype);
      INFO(settings);
      CHECK(outcome_of(evidence_of(settings, operands_with(settings, "grad_output", gradient))) ==
            "rounding");
    }
  }
}

TEST_CASE("one token whose ranks' partial sums all round one way raises no alarm") {
  for (Index seed = 0; seed < 12; ++seed) {
    const Tensor weight = by_position(DType::bf16, {4096, 64}, [&](Index at) {
      return static_cast<float>(RandomStream(seed, "weight").below(1000, at)) / 90000;
    });
    // As a cross-entropy's gradient: one term of nearly -1, and the others add up to that.
    const Tensor input = by_position(DType::bf16, {1, 64}, [&](Index at) {
      return at == seed ? -1 : static_cast<float>(RandomStream(seed, "x").below(32, at)) / 1000;
    });
    INFO(seed);
    CHECK(outcome_of(evidence_of("op=row-linear bias=none ranks=8 tokens=1 in=64 out=4096",
                                 {{"input", input}, {"weight", weight}})) == "rounding");
  }
}

TEST_CASE(
    "a bias that is added after rounding is no factor, though one column outweighs the rest") {
  const std::string sizes = "op=column-linear ranks=2 tokens=512 in=64 out=64";
  TensorMap operands = operands_with(sizes, "input", normal(DType::bf16, {512, 64}, "x", 1, 3));
  // Each value of column 0 lies between 16 and 32, where a step is 1/8.
  operands["weight"] = by_position(DType::bf16, {64, 64}, [](Index at) {
    return at < 64 ? 0.125F : static_cast<float>((at * at % 13) - 6) / 500;
  });
  operands["bias"] = filled(DType::bf16, {64}, 0.06F);
  const Judgement judgement = judge(evidence_of(sizes + " bias=separate", operands), {}, false);
  CHECK(is_pass(judgement.verdict));
  CHECK(output_error(judgement).strict.has_value());
}

TEST_CASE("a factor of 2 on four ranks is called 2") {
  const Judgement judgement = judge(evidence_of("op=row-linear inject=wrong-scale=2"), {}, false);
  CHECK(judgement.causes.front().evidence == "it is the right result times 2");
}

}  // namespace shardiff
