#pragma once

#include <nlohmann/json.hpp>

#include <string>
#include <string_view>

namespace shardiff {

using Json = nlohmann::ordered_json;

inline constexpr int kMaxNesting = 64;

// Takes JSON as people type it: with a byte-order mark, comments and trailing commas.
// `source` names the text in errors.
[[nodiscard]] Json parse_json(std::string_view text, std::string_view source);

// One line if `indent` is negative. Bytes that are not UTF-8 become U+FFFD.
[[nodiscard]] std::string json_text(const Json& json, int indent = -1);

// NaN and infinity are the strings "nan", "inf" and "-inf".
[[nodiscard]] Json json_number(double value);
[[nodiscard]] double number_from(const Json& json);

// A string without its quotes, and anything else as JSON.
[[nodiscard]] std::string plain_text(const Json& json);

}  // namespace shardiff
