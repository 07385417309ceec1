#include <algorithm>

#include "../judge/cases.hpp"
#include "shardiff/mesh/join.hpp"
#include "shardiff/report/command_line.hpp"
#include "shardiff/report/outcome.hpp"
#include "study/trials.hpp"

namespace shardiff {
namespace {

std::string random_settings(Dice& dice) {
  const auto size = [&] { return dice.between(1, dice.one_of<Index>({3, 20, 150})); };
  const auto flag = [&] { return dice.one_of({"true", "false"}); };
  const std::string op = operator_names()[dice.between(0, std::ssize(operators()) - 1)];
  const auto ranks = dice.one_of<Index>({1, 2, 3, 4, 6, 8, 16});
  const Index divisor = ranks % 2 == 0 ? dice.one_of<Index>({1, 2, ranks}) : 1;
  std::string text = fmt::format(
      "op={} ranks={} tokens={} in={} out={} hidden={} ffn={} vocab={} elements={} seed={}", op,
      ranks, size(), size(), size(), size(), size(), size(), size() * size(),
      dice.between(0, 1 << 20));
  text += fmt::format(
      " dtype={} data={} order={} split={} sharded.norm={} sharded.clip={} norm-type={} "
      "sharded.bias={}",
      dice.one_of({"fp32", "tf32", "fp16", "bf16"}),
      dice.one_of({"normal", "uniform", "xavier", "outliers", "constant",
                   op == "block" ? "normal" : "integers"}),
      dice.one_of({"ring", "tree", "sequential"}), dice.one_of({"tokens", "hidden"}),
      dice.one_of({"torch", "apex", "llama"}), dice.one_of({"torch", "megatron"}),
      dice.one_of({"1", "2", "inf"}), dice.one_of({"fused", "separate", "rank0"}));
  text += fmt::format(
      " sequence-parallel={} overlap={} fuse-accumulation={} post-norm={} pre-divide={} "
      "micro-batches={} pipeline={} shard-size={}",
      flag(), flag(), flag(), flag(), flag(), dice.one_of({1, 1, 3}), divisor, divisor);
  return text + dice.one_of({"", "", " main-grad=fp32", " reduce-dtype=fp32"});
}

HashEntry first_hashes(const std::string& settings) {
  return run_case(settings_from(settings)).tensors().front()->hash.value_or(HashEntry{});
}

Tensor sharded_result(const Evidence& evidence, const std::string& name) {
  return join(name, evidence.full.at(name).shape(), chunks_of(evidence.ranks, name),
              layout_for(evidence.layouts, name))
      .tensor();
}

// Whether assert_close fails at this share of the suggested tolerance.
bool fails(const Tensor& expected, const Tensor& actual, const Suggestion& advice, double share) {
  return difference(expected, actual, {share * advice.rtol, share * advice.atol}).mismatched > 0;
}

// On how many of 1,000 other seeds each suggested tolerance, and a quarter of it, fails.
void check_suggestions(const std::string& settings) {
  const Experiment experiment(settings_from(settings));
  const Evidence first = experiment.execute(experiment.config()).evidence;
  std::vector<TensorJudgement> tensors = judge(first, {}, false).tensors;
  std::erase_if(tensors, [](const auto& tensor) {
    return !tensor.suggested || tensor.difference.different == 0;
  });
  std::map<std::string, std::array<Index, 2>> failures;

  Case variant = experiment.config();
  for (Index seed = 1; seed <= 1000 && !tensors.empty(); ++seed) {
    variant.set(kSeed, seed);
    const Evidence evidence = experiment.execute(variant).evidence;
    for (const auto& tensor : tensors) {
      const Suggestion advice = tensor.suggested.value_or(Suggestion{});
      const Tensor& expected = evidence.full.at(tensor.name);
      const Tensor actual = sharded_result(evidence, tensor.name);
      failures[tensor.name][0] += fails(expected, actual, advice, 1) ? 1 : 0;
      failures[tensor.name][1] += fails(expected, actual, advice, 0.25) ? 1 : 0;
    }
  }
  for (const auto& tensor : tensors) {
    INFO(settings << ' ' << tensor.name);
    const Suggestion advice = tensor.suggested.value_or(Suggestion{});
    const Tensor faulty = scaled(sharded_result(first, tensor.name),
                                 static_cast<float>(1 + advice.catches), tensor.sharded_dtype);
    CHECK(failures[tensor.name][0] <= 1);
    CHECK(failures[tensor.name][1] >= 1);
    CHECK(fails(first.full.at(tensor.name), faulty, advice, 1));
  }
}

}  // namespace

TEST_CASE("correct runs of any shape, rank count, dtype and kernel raise no alarm") {
  Dice dice("no false alarms");
  const char* asked = std::getenv("SHARDIFF_PROPERTY_ROUNDS");
  for (Index round = 0; round < to_integer(asked != nullptr ? asked : "").value_or(500); ++round) {
    const std::string settings = random_settings(dice);
    const Report report = run_case(settings_from(settings), {.brief = true});
    // An fp16 sum of thousands of terms really can leave the range.
    const bool overflows = report.verdict == Outcome::overflow && report.config["dtype"] == "fp16";
    INFO(reproducing_command(report));
    CHECK((exit_status(report) == 0 || overflows));
  }
}

TEST_CASE("the inputs do not depend on the number of ranks, and never change") {
  const auto hashes = [](const char* ranks) {
    return first_hashes(std::string("op=row-linear algo=ordered tokens=4 in=32 out=8 ") + ranks);
  };
  CHECK(hashes("ranks=2").unsharded == hashes("ranks=5").unsharded);
  CHECK(hashes("ranks=2").unsharded == "11658087842a8193");
}

TEST_CASE("the invariant schedule gives one result at 1, 2, 4 and 8 ranks") {
  for (const char* backend : {"sim:h100", "sim:a100 dtype=fp32", "cpu algo=ordered"}) {
    const auto hash = [&](Index ranks) {
      return first_hashes(
                 fmt::format(
                     "op=row-linear tokens=8 in=328 out=24 invariant=true ranks={} backend={}",
                     ranks, backend))
          .sharded;
    };
    for (const Index ranks : {2, 4, 8}) CHECK(hash(ranks) == hash(1));
  }
}

TEST_CASE("Wilson's interval on paper") {
  CHECK(std::abs(confidence_interval(0, 100).second - 0.0370) < 1e-4);
  CHECK(std::abs(confidence_interval(50, 100).first - 0.4038) < 1e-4);
}

TEST_CASE("suggested tolerances hold, are not loose, and catch what they say", "[slow]") {
  for (const char* op : {"column-linear", "row-linear", "layernorm", "rmsnorm", "clip"}) {
    for (const char* dtype : {"fp32", "tf32", "fp16", "bf16"})
      check_suggestions(fmt::format("op={} dtype={}", op, dtype));
  }
}

}  // namespace shardiff
