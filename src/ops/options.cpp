#include "shardiff/ops/options.hpp"

#include "shardiff/judge/options.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {

void parse_value(const std::string& text, Injection& out) {
  const auto equals = text.find('=');
  Strings faults = spellings<Cause>();
  std::erase_if(faults, [](const std::string& word) {
    return !is_fault(verdict_of(parse_word<Cause>(word)));
  });
  out.cause = parse_word<Cause>(faults[choose_word(text.substr(0, equals), faults)]);

  if (equals == std::string::npos) return;
  if (out.cause != Cause::wrong_scale && out.cause != Cause::wrong_epsilon) {
    throw InputError("only wrong-scale and wrong-epsilon take a value");
  }
  parse_value(text.substr(equals + 1), out.amount);
}

Json value_json(const Injection& value) {
  return word_for(value.cause) + (value.amount ? fmt::format("={}", *value.amount) : "");
}

Options run_options() {
  return merged({{&kOp, &kRanks, &kDtype, &kData, &kScale, &kSeed, &kInputs, &kCollective},
                 backend_options(),
                 judge_options(),
                 {&kTrials, &kInject, &kRemedies, &kLabel}});
}

Options sum_options() { return {&kInvariant, &kReduceDtype, &kOrder}; }

bool plants(const Case& config, Cause fault) {
  const auto& injection = config[kInject];
  return injection && injection->cause == fault;
}

DType result_dtype(const Case& config) {
  const DType dtype = config[kDtype];
  return storage_of(config[kOutDtype].value_or(is_fp8(dtype) ? DType::bf16 : dtype));
}

}  // namespace shardiff
