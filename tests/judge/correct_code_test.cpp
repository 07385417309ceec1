// Correct computations on which a simple noise model raises false alarms.
#include <algorithm>

#include "cases.hpp"
#include "shardiff/ops/linear/settings.hpp"

namespace shardiff {
namespace {

// A [4, k] by [4, k] product with the weight all ones, so that the input's terms are the sum's.
std::string outcome_of_sum(const std::string& settings, DType dtype, Index k,
                           const std::function<float(Index col, float noise)>& term) {
  const Floats noise = normal(DType::fp32, {4 * k}, "terms").floats();
  const Tensor input =
      by_position(dtype, {4, k}, [&](Index at) { return term(at % k, noise[at]); });
  return outcome_of(evidence_of(
      fmt::format("op=row-linear tokens=4 out=4 in={} dtype={} {}", k, name_of(dtype), settings),
      {{"input", input}, {"weight", filled(dtype, {4, k}, 1)}}));
}

}  // namespace

TEST_CASE("sequential fp32 sums of constant, same-sign, sorted and drifting terms are rounding") {
  for (const Index k : {256, 4096, 65536}) {
    INFO("k " << k);
    const auto place = [k](Index col) {
      return (2 * static_cast<float>(col) / static_cast<float>(k)) - 1;
    };
    CHECK(outcome_of_sum("algo=ordered", DType::fp32, k, [](Index, float) { return 0.1F; }) ==
          "rounding");
    CHECK(outcome_of_sum("ranks=2", DType::fp32, k, [](Index, float) { return 0.1F; }) ==
          "rounding");
    CHECK(outcome_of_sum("algo=ordered", DType::fp32, k,
                         [](Index, float noise) { return std::abs(noise); }) == "rounding");
    CHECK(outcome_of_sum("algo=ordered", DType::fp32, k, [&](Index col, float noise) {
            return place(col) + (1e-4F * noise);
          }) == "rounding");
    CHECK(outcome_of_sum("algo=ordered", DType::fp32, k,
                         [&](Index col, float noise) { return place(col) + noise; }) == "rounding");
  }
}

TEST_CASE("bf16 partial sums that cancel across ranks are rounding") {
  for (const char* ranks : {"ranks=2", "ranks=8"}) {
    CHECK(outcome_of_sum(ranks, DType::bf16, 4096, [](Index col, float noise) {
            return noise + (col < 2048 ? 1.0F : -1.0F);
          }) == "rounding");
  }
}

TEST_CASE("correct forms of a linear layer are rounding") {
  for (const char* form :
       {"split-k=2 split-scheme=in-place", "split-k=8 split-scheme=in-place",
        "split-k=16 split-scheme=in-place", "split-k=16 split-scheme=output-type", "ranks=8",
        "ranks=64", "ranks=512", "bias=rank0", "bias=separate", "sequence-parallel=true",
        "reduce-dtype=fp32", "main-grad=fp32 micro-batches=4",
        "main-grad=fp32 micro-batches=4 fuse-accumulation=true", "micro-batches=4 tokens=64",
        "tokens=1 out=1", "dtype=fp16 scale=1e-6 bias=none ranks=8",
        "dtype=fp16 scale=1e-6 bias=none ranks=64", "dtype=fp32 out-dtype=bf16"}) {
    INFO(form);
    CHECK(outcome_of(evidence_of(std::string("op=row-linear tokens=16 in=2048 out=48 ranks=1 ") +
                                 form)) == "rounding");
  }
}

TEST_CASE("one-element results raise no alarm") {
  for (int seed = 0; seed < 300; ++seed) {
    REQUIRE(outcome_of(evidence_of(fmt::format("op=row-linear tokens=1 out=1 in=64 ranks=2 seed={}",
                                               seed))) == "rounding");
  }
}

TEST_CASE("autocast is rounding") {
  Evidence evidence = evidence_of("op=column-linear dtype=fp32");
  TensorMap cast;
  for (const char* name : {"input", "weight", "bias", "grad_output"})
    cast[name] = converted(evidence.full.at(name), DType::bf16);
  const TensorMap narrow = evidence_of("op=column-linear dtype=bf16", cast).full;
  for (const char* name : {"output", "grad_output"}) evidence.full[name] = narrow.at(name);
  for (const char* name : {"grad_input", "grad_weight", "grad_bias"})
    evidence.full[name] = converted(narrow.at(name), DType::fp32);
  evidence.ranks.clear();
  CHECK(outcome_of(evidence) == "rounding");
}

TEST_CASE("tensor cores with fp32 partial sums are rounding, and a 16-bit accumulator is not") {
  for (const auto& gpu :
       {"v100 dtype=fp16", "a100 dtype=bf16", "a100 dtype=tf32", "h100 dtype=bf16",
        "h100 dtype=fp16", "b200 dtype=e4m3", "ada dtype=e4m3", "h100 dtype=e5m2"}) {
    for (const char* form :
         {"in=100 remainder=first", "in=4096 split-k=4", "in=4096 promote-every=128", "in=65536"}) {
      for (const bool same_sign : {false, true}) {
        const std::string settings = fmt::format(
            "op=row-linear tokens=2 out=8 ranks=2 out-dtype=fp32 backend=sim:{} {}", gpu, form);
        const Case config = parse_case(settings_from(settings));
        const auto operand = [&](Index rows, const char* name) {
          const Floats values = normal(DType::fp32, {rows * config[kIn]}, name).floats();
          return by_position(config[kDtype], {rows, config[kIn]}, [&](Index at) {
            return same_sign ? std::abs(values[at]) : values[at];
          });
        };
        INFO(settings << " same sign " << same_sign);
        CHECK(outcome_of(evidence_of(settings, {{"input", operand(2, "x")},
                                                {"weight", operand(8, "w")}})) == "rounding");
      }
    }
  }
  for (const char* form : {"dtype=fp16 accumulate=fp16", "dtype=bf16 accumulate=bf16",
                           "dtype=fp16 accumulate=fp16 in=8192"}) {
    INFO(form);
    CHECK(outcome_of(evidence_of(std::string("op=row-linear tokens=16 out=32 backend=sim:h100 ") +
                                 form)) == "precision-loss low-precision-accumulation");
  }
}

TEST_CASE("narrow rows, and rows with no variance, raise no alarm") {
  for (const Index width : {1, 2, 3, 8}) {
    for (const char* op : {"layernorm", "rmsnorm"})
      CHECK(outcome_of(evidence_of(
                fmt::format("op={} dtype=fp32 tokens=2000 hidden={}", op, width))) == "rounding");
  }
  const Judgement constant =
      judge(evidence_of("op=layernorm dtype=fp32 data=constant scale=30 eps=1e-12"), {}, false);
  CHECK(outcome_of(constant) == "rounding");
  CHECK(joined(constant.notes, " ").find("means little") != std::string::npos);
}

TEST_CASE("nearly normalised input and repeated rows do not trip the slope test") {
  const Tensor normalised =
      evidence_of("op=layernorm unit-gain=true hidden=1024").full.at("output");
  const Tensor repeated = strided(normal(DType::bf16, {1024}, "row"), {64, 1024}, {0, 1}, 0);
  for (const Tensor& input : {normalised, repeated}) {
    for (const char* form : {"op=layernorm norm=apex", "op=rmsnorm norm=llama", "op=rmsnorm"}) {
      INFO(form);
      CHECK(outcome_of(evidence_of(
                std::string("hidden=1024 ") + form,
                {{"input", input}, {"weight", normal(DType::bf16, {1024}, "gain", 0.2F, 1)}})) ==
            "rounding");
    }
  }
}

TEST_CASE("a rounded clip factor is rounding") {
  for (int seed = 0; seed < 100; ++seed)
    REQUIRE(outcome_of(evidence_of(
                fmt::format("op=clip elements=2000 max-norm=0.3 seed={}", seed))) == "rounding");
}

TEST_CASE("the largest error of 67 million elements stays within the limit", "[slow]") {
  for (const char* dtype : {"bf16", "fp32"}) {
    CHECK(outcome_of(evidence_of(fmt::format(
              "op=column-linear tokens=8192 in=16 out=8192 ranks=1 dtype={}", dtype))) ==
          "rounding");
  }
}

}  // namespace shardiff
