#pragma once

#include <array>

#include "shardiff/config/case.hpp"
#include "shardiff/config/json.hpp"

// Flags and config keys are the same words. Both become "settings": a flat JSON object.
namespace shardiff {

// These name files to load or run, so only the command line may give them.
inline constexpr std::array kLibraryKeys{"cublas", "nccl", "from-python"};

// The sizes of all operators. Each has some of them.
inline constexpr std::array kSizeKeys{"tokens", "in", "out", "hidden", "ffn", "vocab", "elements"};

// Lower-cases keys, turns _ into - and {"sharded": {"k": v}} into "sharded.k", and refuses keys
// that neither an option nor `other_keys` has.
[[nodiscard]] Json normalise_settings(const Json& object, const Strings& other_keys = {});

// `overrides` laid over `settings`. A plain kernel key also replaces the one-sided ones below it.
[[nodiscard]] Json overlaid(Json settings, const Json& overrides);

[[nodiscard]] Case parse_case(const Json& settings);

// Every setting that has a value, so that a later change of defaults cannot change a replay.
[[nodiscard]] Json settings_of(const Case& config);

// The same keys, checked, with numbers and words in their plain forms.
[[nodiscard]] Json typed_settings(const Json& settings);

// Those of `settings` that differ from the defaults, as command-line words.
[[nodiscard]] Strings flags_of(const Json& settings);

}  // namespace shardiff
