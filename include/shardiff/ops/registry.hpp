#pragma once

#include "shardiff/config/settings.hpp"
#include "shardiff/ops/operator.hpp"

// Every operator, and through them every option.
namespace shardiff {

[[nodiscard]] const std::vector<Operator>& operators();
[[nodiscard]] Strings operator_names();
[[nodiscard]] const Operator& find_operator(const std::string& name);

// In the order of --help. Every operator accepts them all, so that one config can serve several.
[[nodiscard]] const Options& all_options();

// As in config/settings.hpp, with all options.
[[nodiscard]] Case parse_case(const Json& settings);
[[nodiscard]] inline Json settings_of(const Case& config) {
  return settings_of(all_options(), config);
}

// The same keys, checked, with numbers and words in their plain forms.
[[nodiscard]] Json typed_settings(const Json& settings);

// Whether anything reads the option when the operator runs on that backend, which may be unknown.
[[nodiscard]] bool is_read(const AnyOption& option, const Operator& op,
                           const std::string& backend = "");

}  // namespace shardiff
