#pragma once

#include "shardiff/config/case.hpp"
#include "shardiff/config/json.hpp"

// Flags and config keys are the same words. Both become "settings": a flat JSON object.
namespace shardiff {

// Lower-cases keys, turns _ into - and {"sharded": {"k": v}} into "sharded.k", and refuses keys
// that neither an option nor `other_keys` has.
[[nodiscard]] Json normalise_settings(const Options& options, const Json& object,
                                      const Strings& other_keys = {});

// `overrides` laid over `settings`. A plain key also replaces the one-sided ones below it.
[[nodiscard]] Json overlaid(Json settings, const Json& overrides);

[[nodiscard]] Case parse_case(const Options& options, const Json& settings);

// Every setting that has a value, so that a later change of defaults cannot change a replay.
[[nodiscard]] Json settings_of(const Options& options, const Case& config);

// The option that a key sets, on either side or both. Null if there is none.
[[nodiscard]] const AnyOption* find_option(const Options& options, std::string_view key);

// Those of `settings` that differ from the defaults, as command-line words.
[[nodiscard]] Strings flags_of(const Options& options, const Json& settings);

}  // namespace shardiff
