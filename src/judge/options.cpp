#include "shardiff/judge/options.hpp"

#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

const Option<std::optional<double>> kRtol{
    "rtol",
    Topic::judgement,
    {},
    "With --atol: the relative tolerance to test (default: assert_close's)",
    {0}};
const Option<std::optional<double>> kAtol{
    "atol", Topic::judgement, {}, "With --rtol: the absolute tolerance", {0}};
const Option<std::vector<Allowance>> kAllow{"allow",
                                            Topic::judgement,
                                            {},
                                            "Pass these causes as intended, such as tf32 or "
                                            "low-precision-reduction, or eager for compiled code"};
const Option<Index> kSample{"sample",
                            Topic::judgement,
                            0,
                            "Judge about N random elements of each tensor against fp64; 0 for all",
                            {0}};

}  // namespace

void parse_value(const std::string& text, Allowance& out) {
  const std::map<std::string, Allowance> named{{"tf32", kAllowTf32}, {"eager", kAllowEager}};
  const auto found = named.find(lower_case(text));
  out = found != named.end() ? found->second : Allowance{parse_word<Cause>(text)};
}

Json value_json(const Allowance& value) {
  if (value.is_eager) return "eager";
  return value.fewest_bits > 0 ? "tf32" : word_for(value.cause);
}

Options judge_options() { return {&kRtol, &kAtol, &kFailOn, &kAllow, &kSample}; }

JudgeOptions judge_settings(const Case& config) {
  if (config[kRtol].has_value() != config[kAtol].has_value())
    throw InputError("give both --rtol and --atol or neither, as assert_close requires");
  return {config[kRtol], config[kAtol], config[kAllow], config[kSample]};
}

}  // namespace shardiff
