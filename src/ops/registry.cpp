#include "shardiff/ops/registry.hpp"

#include <algorithm>

#include "shardiff/judge/options.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {

// NAME stands for NAME_operator(), which a folder of ops/ defines.
// clang-format off
#define SHARDIFF_OPERATORS(OPERATOR) \
  OPERATOR(column_linear)            \
  OPERATOR(row_linear)               \
  OPERATOR(layernorm)                \
  OPERATOR(rmsnorm)                  \
  OPERATOR(clip)                     \
  OPERATOR(grad_sync)                \
  OPERATOR(all_reduce)               \
  OPERATOR(block)
// clang-format on

#define SHARDIFF_DECLARE(name) Operator name##_operator();
SHARDIFF_OPERATORS(SHARDIFF_DECLARE)

const std::vector<Operator>& operators() {
#define SHARDIFF_MAKE(name) name##_operator(),
  static const std::vector<Operator> table{SHARDIFF_OPERATORS(SHARDIFF_MAKE)};
  return table;
}

Strings operator_names() {
  Strings names;
  for (const auto& op : operators()) names.emplace_back(op.name);
  return names;
}

const Operator& find_operator(const std::string& name) {
  if (name.empty())
    throw InputError("no operator is named: give one of {}", joined(operator_names(), ", "));
  try {
    return operators()[choose_word(name, operator_names())];
  } catch (const InputError& error) {
    throw InputError("unknown operator: {}", error.what());
  }
}

const Options& all_options() {
  static const Options options = [] {
    std::vector<Options> lists;
    for (const auto& op : operators()) lists.push_back(op.options);
    lists.push_back(run_options());
    Options all = merged(lists);
    std::ranges::stable_sort(all, {}, &AnyOption::topic);
    return all;
  }();
  return options;
}

Case parse_case(const Json& settings) {
  Case config = parse_case(all_options(), settings);
  std::string op = lower_case(config[kOp]);
  std::ranges::replace(op, '_', '-');
  config.set(kOp, op);
  config.set(kBackend, lower_case(config[kBackend]));
  std::ignore = judge_settings(config);  // refuses half a tolerance before any long work
  return config;
}

Json typed_settings(const Json& settings) {
  const Json all = settings_of(parse_case(settings));
  Json typed = Json::object();
  for (const auto& [key, value] : settings.items()) typed[key] = all.value(key, value);
  return typed;
}

bool is_read(const AnyOption& option, const Operator& op, const std::string& backend) {
  const auto lists = [&](const Options& options) {
    return std::ranges::count(options, &option) > 0;
  };
  static const Options of_every_run = run_options();
  return (lists(op.options) || lists(of_every_run)) &&
         (backend.empty() || !lists(options_ignored_by(backend)));
}

}  // namespace shardiff
