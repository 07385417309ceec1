#include "shardiff/config/causes.hpp"

#include "cases.hpp"
#include "shardiff/ops/clip/formula.hpp"
#include "shardiff/ops/norm/formula.hpp"

namespace shardiff {
namespace {

std::string expected_outcome(Cause cause) {
  return fmt::format("{} {}", word_for(verdict_of(cause)), word_for(cause));
}

const Diagnosis& sharded_error(const Judgement& judgement) {
  static const Diagnosis none;
  const auto& error = judgement.tensors.front().sharded;
  return error ? *error : none;
}

}  // namespace

TEST_CASE("every fault that --inject plants is named, and nothing else") {
  for (const auto& op : operator_names()) {
    for (const Fault& fault : find_operator(op).runnable().faults) {
      const Cause cause = fault.cause;
      for (const std::string dtype : {"fp32", "fp16", "bf16"}) {
        // These change the norm by less than one rounding of a 16-bit total_norm.
        const bool invisible = (op == "clip" && cause == Cause::low_precision_reduction) ||
                               (op == "block" && cause == Cause::double_count);
        if (invisible && dtype != "fp32") continue;
        const std::string settings = fmt::format(
            "op={} dtype={} inject={} tokens=16 out=128 hidden=128 ffn=512 vocab=512 elements=4096 "
            "shard-size={}",
            op, dtype, word_for(cause), cause == Cause::shard_order ? 4 : 2);
        INFO(settings);
        CHECK(outcome_of(evidence_of(settings)) == expected_outcome(cause));
      }
    }
  }
}

TEST_CASE("every fault has a remedy, and of the kinds of rounding only those that can be avoided") {
  for (const auto& word : spellings<Cause>()) {
    const auto cause = parse_word<Cause>(word);
    INFO(word);
    const bool is_avoidable = cause == Cause::narrow_partials || cause == Cause::nondeterministic;
    CHECK(remedy_for(cause).empty() != (is_fault(verdict_of(cause)) || is_avoidable));
  }
}

TEST_CASE("evidence carries the fitted value") {
  const auto fit = [](const std::string& settings, const std::string& key) {
    return judge(evidence_of(settings), {}, false).causes.front().fit.at(key);
  };
  CHECK(fit("op=row-linear inject=wrong-scale", "factor") == 0.25);
  CHECK(fit("op=rmsnorm dtype=fp32 inject=wrong-epsilon=1e-6 scale=0.02", "eps") == 1e-6);
  CHECK(std::abs(fit("op=layernorm dtype=fp32 inject=wrong-epsilon=3e-3", "eps") - 3e-3) < 1e-6);
  CHECK(fit("op=row-linear dtype=fp32 sharded.tf32=true", "mantissa_bits") == 10);
  CHECK(fit("op=rmsnorm dtype=fp16 inject=out-of-range", "size") == 384 * 384);
}

TEST_CASE("a 0.1% scale error in bf16 is found at up to 8 ranks") {
  for (const Index ranks : {1, 2, 4, 8}) {
    for (const char* data : {"normal", "uniform", "outliers"}) {
      // The error enters before the last rounding, as it would in real code.
      const std::string settings =
          fmt::format("op=row-linear bias=none ranks={} data={}", ranks, data);
      Evidence evidence = evidence_of(settings);
      std::vector<Tensor> partials;
      for (auto& rank : evidence.ranks) {
        const Gemm gemm{Pass::forward, rank.at("input"), rank.at("weight"), DType::fp32};
        partials.push_back(scaled(
            make_backend(backend_settings(parse_case({{"backend", "cpu"}})))->gemm(gemm).values,
            1.001F, DType::bf16));
      }
      const auto group = make_local_group(ranks);
      store(evidence.ranks, "output", group->all_reduce(partials, {group->everyone()}));
      INFO(settings);
      CHECK(outcome_of(evidence) == "defect wrong-scale");
    }
  }
}

TEST_CASE("the side that is wrong is named") {
  const auto side = [](const std::string& flag) {
    return judge(evidence_of("op=column-linear dtype=fp32 " + flag), {}, false).causes.front().side;
  };
  CHECK(side("unsharded.tf32=true") == "unsharded");
  CHECK(side("tf32=true") == "both");
  CHECK(judge(evidence_of("op=column-linear dtype=fp32 tf32=true"), {.allow = {kAllowTf32}}, false)
            .verdict == Verdict::rounding);
}

TEST_CASE("--allow tf32 allows nothing coarser") {
  CHECK(judge(evidence_of("op=row-linear dtype=tf32 inject=low-precision-operands"),
              {.allow = {kAllowTf32}}, false)
            .verdict == Verdict::precision_loss);
}

TEST_CASE("dropped terms are a defect, though they look like noise") {
  for (const char* dtype : {"fp32", "fp16", "bf16"}) {
    for (const auto& [first, count] : {std::pair{511, 1}, {504, 8}, {100, 1}, {0, 3}, {190, 70}}) {
      const std::string settings = fmt::format("op=column-linear dtype={}", dtype);
      Evidence evidence = evidence_of(settings);
      TensorMap operands = evidence.full;
      const Range dropped{first, count};
      operands["input"] = by_position(operands["input"].dtype(), {64, 512}, [&](Index at) {
        return at % 512 >= dropped.begin && at % 512 < dropped.end()
                   ? 0
                   : static_cast<float>(evidence.full.at("input").at(at));
      });
      const Evidence without = evidence_of(settings, operands);
      for (std::size_t rank = 0; rank < 4; ++rank)
        evidence.ranks[rank]["output"] = without.ranks[rank].at("output");
      const Judgement judgement = judge(evidence, {.allow = {kAllowTf32}}, false);
      INFO(dtype << ' ' << first);
      REQUIRE(outcome_of(judgement) == "defect dropped-terms");
      CHECK(judgement.causes.front().fit.at("first") == first);
      CHECK(judgement.causes.front().fit.at("terms") == count);
    }
  }
}

TEST_CASE("an unbiased variance is found in every dtype") {
  for (const char* dtype : {"fp32", "fp16", "bf16"}) {
    for (const Index width : {1024, 4096}) {
      Evidence evidence =
          evidence_of(fmt::format("op=layernorm ranks=1 hidden={} dtype={}", width, dtype));
      TensorMap operands = evidence.full;
      operands["weight"] = scaled(
          operands["weight"], static_cast<float>(std::sqrt(1 - (1.0 / static_cast<double>(width)))),
          DType::fp32);
      const Tensor wide =
          evidence_of(fmt::format("op=layernorm ranks=1 hidden={} dtype=fp32", width), operands)
              .full.at("output");
      evidence.ranks[0]["output"] = converted(wide, parse_dtype(dtype));
      INFO(dtype << ' ' << width);
      CHECK(outcome_of(evidence) == "defect wrong-scale");
    }
  }
}

TEST_CASE(
    "a 16-bit statistic in an fp32 norm is a loss of precision, and other row scales are not") {
  constexpr Index kWidth = 96;
  const auto outcome = [](const std::function<float(float)>& scale_from_squares) {
    // Enough rows that some statistics lie at a tie.
    Evidence evidence = evidence_of("op=rmsnorm dtype=fp32 ranks=1 tokens=8192 hidden=96");
    const Floats x = evidence.full.at("input").floats();
    const Floats gain = evidence.full.at("weight").floats();
    Floats squares(x.size() / kWidth);
    for (std::size_t at = 0; at < x.size(); ++at) squares[at / kWidth] += x[at] * x[at];
    change_on_ranks(evidence, "output", [&](Index, Index at, float) {
      return x[at] * scale_from_squares(squares[at / kWidth]) * gain[at % kWidth];
    });
    return outcome_of(evidence);
  };
  const auto scale = [](float variance) { return 1 / std::sqrt(variance + 1e-5F); };
  const std::string loss = expected_outcome(Cause::low_precision_accumulation);

  CHECK(outcome([&](float sum) { return scale(sum / kWidth); }) == "rounding");
  CHECK(outcome([&](float sum) { return scale(Bf16::round(sum / kWidth)); }) == loss);
  CHECK(outcome([&](float sum) { return scale(Fp16::round(sum) / kWidth); }) == loss);
  CHECK(outcome([&](float sum) { return Bf16::round(scale(sum / kWidth)); }) == loss);
  CHECK(outcome([&](float sum) {
          return scale((Fp16::round(sum / 3) + Fp16::round(2 * sum / 3)) / kWidth);
        }) == loss);
  CHECK(outcome([&](float sum) { return scale(sum / kWidth) * (sum > 110 ? 1.001F : 1); }) ==
        "defect");
}

TEST_CASE("a norm that is skipped on nearly normalised rows is no rounded statistic") {
  const Tensor unit = evidence_of("op=rmsnorm dtype=fp32 unit-gain=true").full.at("output");
  const Tensor input = by_position(DType::fp32, unit.shape(), [&](Index at) {
    const Index row = at / unit.cols();
    return static_cast<float>(unit.at(at)) * (1 + (1e-5F * static_cast<float>(row)));
  });
  Evidence evidence =
      evidence_of("op=rmsnorm dtype=fp32 ranks=1",
                  {{"input", input}, {"weight", filled(DType::fp32, {unit.cols()}, 1)}});
  evidence.ranks[0]["output"] = input;
  CHECK(outcome_of(evidence) == "defect");
}

TEST_CASE(
    "NaN in an fp16 norm's gradient is an overflow only if it fills the rows of small variance") {
  const auto outcome = [](const std::string& flags, Index spoilt) {
    Evidence evidence = evidence_of("op=rmsnorm ranks=1 tokens=4 hidden=512 " + flags);
    change_on_ranks(evidence, "grad_input",
                    [&](Index, Index at, float value) { return at < spoilt ? NAN : value; });
    return outcome_of(evidence);
  };
  // (0.02^2)^-1.5 is 125,000.
  CHECK(outcome("dtype=fp16 scale=0.02", 2048) == "overflow out-of-range");
  CHECK(outcome("dtype=fp16 scale=0.02", 1024) == "defect");
  CHECK(outcome("dtype=fp16 scale=0.02", 1) == "defect");
  CHECK(outcome("dtype=fp16 scale=0.05", 2048) == "defect");
  CHECK(outcome("dtype=bf16 scale=0.02", 2048) == "defect");
}

TEST_CASE("a rotation of flat shards is named though it moves the padding") {
  Evidence evidence = evidence_of("op=grad-sync dtype=fp32 parameters=w:7x33:dim0");
  const auto ranks = evidence.ranks;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank)
    evidence.ranks[rank]["grad.w"] = ranks[(rank + 1) % ranks.size()].at("grad.w");
  const Finding first = judge(evidence, {}, false).causes.front();
  CHECK(first.cause == Cause::shard_order);
  CHECK(first.evidence == "the flat shards are 1, 2, 3, 0, in place of 0 to 3");
}

TEST_CASE("a 16-bit running sum is named in a gradient that is mostly zeros") {
  constexpr Index kRows = 256;
  const Floats terms = normal(DType::bf16, {384}, "terms").floats();
  const Tensor grad_output = by_position(
      DType::bf16, {kRows, 384}, [&](Index at) { return at % 384 < 9 ? terms[at % 384] : 0; });
  const Tensor running = by_position(DType::bf16, {384}, [&](Index col) {
    float sum = 0;
    for (Index token = 0; token < kRows; ++token)
      sum = Bf16::round(sum + static_cast<float>(grad_output.at(col)));
    return sum;
  });
  const Evidence evidence{{{.formula = shared_formula(NormFormula(true, 1e-5))}},
                          {{"grad_output", grad_output}, {"grad_bias", running}},
                          {}};
  CHECK(outcome_of(evidence) == expected_outcome(Cause::low_precision_accumulation));
}

TEST_CASE("a bias that is left out, or added twice, is pointed out") {
  const auto where = [](float times) {
    Evidence evidence = evidence_of("op=column-linear dtype=fp32 ranks=1");
    const Tensor bias = evidence.full.at("bias");
    change_on_ranks(evidence, "output", [&](Index, Index at, float value) {
      return value + ((times - 1) * static_cast<float>(bias.at(at % bias.size())));
    });
    const Judgement judgement = judge(evidence, {}, false);
    CHECK(outcome_of(judgement) == "defect");
    return sharded_error(judgement).location.value_or(Location{}).text;
  };
  CHECK(where(0).ends_with("without its bias"));
  CHECK(where(2).ends_with("added 2 times"));
  CHECK(where(1.5).ends_with("every column"));
}

TEST_CASE("a sharded layer under autocast is named as such") {
  Evidence evidence = evidence_of("op=row-linear dtype=fp32");
  const Evidence narrow =
      evidence_of("op=row-linear dtype=bf16",
                  {{"input", evidence.full.at("input")}, {"weight", evidence.full.at("weight")}});
  for (std::size_t rank = 0; rank < 4; ++rank)
    evidence.ranks[rank]["output"] =
        added(narrow.ranks[rank].at("output"), evidence.full.at("bias"), DType::fp32);
  const Judgement judgement = judge(evidence, {}, false);
  CHECK(outcome_of(judgement) == expected_outcome(Cause::low_precision_operands));
  CHECK(judgement.causes.front().fit.at("mantissa_bits") == 7);
}

TEST_CASE("a result beyond its dtype is an overflow even if both sides agree") {
  CHECK(
      outcome_of(evidence_of("op=column-linear dtype=fp16 ranks=1 scale=1000 weight-scale=100")) ==
      "overflow out-of-range");
}

TEST_CASE("a long bf16 ring hides neither a lost rank nor its own drift") {
  Evidence evidence = evidence_of("op=row-linear tokens=32 in=2048 out=64 ranks=512 bias=none");
  Tensor input = evidence.full.at("input");
  input = by_position(DType::bf16, input.shape(), [&](Index at) {
    return at % 2048 / 4 == 77 ? 0 : static_cast<float>(input.at(at));
  });
  const Evidence without = evidence_of("op=row-linear tokens=32 in=2048 out=64 ranks=512",
                                       {{"input", input}, {"weight", evidence.full.at("weight")}});
  for (std::size_t rank = 0; rank < 512; ++rank)
    evidence.ranks[rank]["output"] = without.ranks[rank].at("output");
  const Judgement judgement = judge(evidence, {}, false);
  CHECK(outcome_of(judgement) == "defect missing-reduction");
  CHECK(judgement.causes.front().evidence == "the partial sum of rank 77 is left out");
  CHECK(outcome_of(evidence_of(
            "op=row-linear tokens=8 in=2048 out=16 ranks=512 data=constant bias=none")) ==
        "precision-loss low-precision-reduction");
}

TEST_CASE("millions of squares in one fp32 sum are a loss of precision", "[slow]") {
  const Tensor gradient = normal(DType::fp32, {4'000'000}, "gradient");
  float squares = 0;
  for (const float value : gradient.floats()) squares += value * value;
  const Evidence evidence{{{.formula = shared_formula(ClipFormula(1, NormType::two))}},
                          {{"grad.w", gradient}, {"total_norm", fp32({}, {std::sqrt(squares)})}},
                          {}};
  CHECK(outcome_of(evidence) == "precision-loss low-precision-accumulation");
}

TEST_CASE("an error that fits no cause is located, and proven if it is large") {
  const auto where = [](const std::function<bool(Index rank, Index row, Index col)>& wrong) {
    Evidence evidence = evidence_of("op=column-linear dtype=fp32 tokens=35 out=128");
    change_on_ranks(evidence, "output", [&](Index rank, Index at, float value) {
      return wrong(rank, at / 32, at % 32) ? value + 1 : value;
    });
    const Judgement judgement = judge(evidence, {}, false);
    CHECK(outcome_of(judgement) == "defect");
    CHECK(sharded_error(judgement).proven);
    return sharded_error(judgement).location.value_or(Location{}).text;
  };
  CHECK(where([](Index rank, Index row, Index col) { return rank == 2 && row == 5 && col == 7; }) ==
        "1 element: row 5; column 71; on rank 2");
  CHECK(where([](Index rank, Index, Index col) { return rank == 1 && col == 31; }) ==
        "35 elements: every row; column 63; on rank 1; at the edge of a shard");
  CHECK(where([](Index, Index row, Index) { return row >= 32; }) ==
        "384 elements: rows 32-34; every column; the last, partial tile of rows");
  CHECK(where([](Index rank, Index row, Index col) {
          return rank == 3 && row / 16 == 1 && col < 16;
        }) == "256 elements: rows 16-31; columns 96-111; on rank 3; one 16 x 16 tile");
}

TEST_CASE("with integer data, one step of error is a defect") {
  Evidence evidence = evidence_of("op=row-linear data=integers in=4096");
  REQUIRE(judge(evidence, {}, false).verdict == Verdict::identical);
  change_on_ranks(evidence, "output",
                  [](Index, Index at, float value) { return at == 3 ? value + 0.125F : value; });
  CHECK(outcome_of(evidence) == "defect");
}

TEST_CASE("nothing passes as inherited unless an earlier step answers for it") {
  Evidence block = evidence_of("op=block tokens=4");
  change_on_ranks(block, "up.input", [](Index rank, Index at, float value) {
    return rank == 1 && at == 0 ? value + 1 : value;
  });
  CHECK(outcome_of(block) == "defect replicas-disagree");

  Evidence sync = evidence_of("op=grad-sync parameters=w:64:dim0 max-norm=1e6 clip=megatron");
  for (const char* name : {"grad.w", "clipped.w", "total_norm"})
    change_on_ranks(sync, name, [](Index, Index, float value) { return 2 * value; });
  sync.full.erase("local.w");
  CHECK(outcome_of(sync) == "defect inputs-differ");
}

TEST_CASE("a block names the step where bits part, and blames no later one") {
  const Judgement judgement =
      judge(evidence_of("op=block algo=ordered tokens=8 inject=bias-per-rank"), {}, false);
  CHECK(judgement.first_different == "down");
  CHECK(judgement.first_faulty == "down");
  for (const auto& layer : judgement.layers)
    CHECK(is_fault(layer.verdict) == (layer.name == "down"));
}

}  // namespace shardiff
