#include "../support.hpp"
#include "shardiff/ops/linear/settings.hpp"
#include "shardiff/ops/registry.hpp"
#include "shardiff/study/plan.hpp"

namespace shardiff {
namespace {

Plan plan_of(const std::string& text, const Json& flags = Json::object()) {
  return {parse_json(text, "the config"), flags};
}

}  // namespace

TEST_CASE("a config as people type it equals a clean one") {
  const auto typed = plan_of(
      "\xEF\xBB\xBF{\r\n // a comment, }\r\n \"Op\": \"Row_Linear\", \"dtype\": "
      "\"torch.bfloat16\", /* too */\r\n"
      " \"micro_batches\": \"2\", \"tokens\": 1e3, \"label\": \"a,]\", \"sharded\": {\"bias\": "
      "\"Separate\",},\r\n}");
  const auto clean = plan_of(
      R"({"op": "row-linear", "dtype": "bf16", "micro-batches": 2, "tokens": 1000, "label": "a,]", "sharded.bias": "separate"})");
  CHECK(settings_of(parse_case(typed.settings(0))) == settings_of(parse_case(clean.settings(0))));
}

TEST_CASE("a plan's own keys are taken in either case too") {
  CHECK(
      plan_of(R"({"Model": "gpt2", "CASES": [{}, {}], "Axes": {"Ranks": [2, 4]}})").description() ==
      plan_of(R"({"model": "gpt2", "cases": [{}, {}], "axes": {"ranks": [2, 4]}})").description());
}

TEST_CASE("JSON is read as the library would read it") {
  const std::string text =
      R"({"z": [1, -2, 0.5, [], {}, [{"k": null}]], "a": {"z": true, "": "\u00e9"}})";
  CHECK(parse_json(text, "it").dump() == Json::parse(text).dump());
  CHECK(refuses([] { std::ignore = parse_json("{} {}", "it"); }, "it is not valid"));
}

TEST_CASE("mistakes in a config are named") {
  CHECK(refuses([] { plan_of(R"({"tokns": 1})"); }, "Did you mean 'tokens'?"));
  CHECK(refuses([] { plan_of(R"({"axis": {}})"); }, "Did you mean 'axes'?"));
  CHECK(refuses([] { plan_of(R"({"modle": "gpt2"})"); }, "Did you mean 'model'?"));
  CHECK(refuses([] { plan_of(R"({"ranks": 2, "ranks": 4})"); }, "twice"));
  CHECK(refuses([] { plan_of(R"({"axes": {"ranks": [2], "Ranks": [4]}})"); }, "twice"));
  CHECK(refuses([] { plan_of(R"({"from-python": "sh"})"); }, "on the command line"));
  CHECK(refuses([] { plan_of(std::string(100, '[')); }, "deeper than 64"));
  CHECK(
      refuses([] { plan_of(R"({"axes": {"seed": {"to": 10000000}}})"); }, "the limit is 10000000"));
  CHECK(refuses([] { std::ignore = parse_case({{"ranks", 1025}}); }, "the limit is 1024"));
  CHECK(refuses([] { std::ignore = parse_case({{"rtol", 1}}); }, "both --rtol and --atol"));
}

TEST_CASE("settings survive a round trip") {
  const Json settings = settings_of(parse_case({{"op", "clip"},
                                                {"parameters", "w:6x2:dim0,b:6:replica"},
                                                {"inject", "wrong-scale=1.001"},
                                                {"sharded.main-grad", "fp32"},
                                                {"allow", "tf32"},
                                                {"eps", 1e-12}}));
  CHECK(settings_of(parse_case(settings)) == settings);
  CHECK(joined(flags_of(all_options(), settings), " ") ==
        "--parameters w:6x2:dim0,b:6:replica --eps 1e-12 --allow tf32 --inject wrong-scale=1.001 "
        "--sharded.main-grad fp32");
}

TEST_CASE("a plan is its cases at every point of its axes, under the flags") {
  const std::string text =
      R"({"op": "row-linear", "sharded.order": "tree", "cases": [{"model": "llama3-8b"}, {"label": "small"}],
                               "axes": {"ranks": {"from": 2, "to": 8, "times": 2}, "seed": {"from": 5, "to": 9, "step": 4}}})";
  const Plan plan = plan_of(text);
  REQUIRE(plan.size() == 12);
  CHECK(plan.point(11) == Json{{"case", "small"}, {"ranks", 8}, {"seed", 9}});
  CHECK(parse_case(plan.settings(0))[kIn] == 14336);

  const Plan overridden = plan_of(text, {{"ranks", "3"}, {"order", "ring"}});
  CHECK(overridden.size() == 4);
  CHECK(parse_case(overridden.settings(0))[kOrder] == ReduceOrder::ring);
}

}  // namespace shardiff
