#pragma once

#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "shardiff/config/json.hpp"
#include "shardiff/config/vocabulary.hpp"

// How each type of option is read from text and written to JSON.
namespace shardiff {

void parse_value(const std::string& text, bool& out);
void parse_value(const std::string& text, Index& out);
void parse_value(const std::string& text, double& out);
void parse_value(const std::string& text, std::string& out);
void parse_value(const std::string& text, DType& out);

template <class Enum>
  requires std::is_enum_v<Enum>
void parse_value(const std::string& text, Enum& out) {
  out = parse_word<Enum>(text);
}

template <class T>
void parse_value(const std::string& text, std::optional<T>& out) {
  parse_value(text, out.emplace(T{}));
}

template <class T>
void parse_value(const std::string& text, std::vector<T>& out) {
  out.clear();
  for (const auto& item : split(text, ',')) parse_value(item, out.emplace_back());
}

// Null stands for "not set".
[[nodiscard]] Json value_json(const std::string& value);
[[nodiscard]] Json value_json(DType value);

template <class T>
  requires std::is_scalar_v<T>
[[nodiscard]] Json value_json(T value) {
  if constexpr (std::is_enum_v<T>) {
    return word_for(value);
  } else {
    return value;
  }
}

template <class T>
[[nodiscard]] Json value_json(const std::optional<T>& value) {
  return value ? value_json(*value) : Json();
}

template <class T>
[[nodiscard]] Json value_json(const std::vector<T>& values) {
  Json list;
  for (const auto& value : values) list.push_back(value_json(value));
  return list;
}

// A setting as it would be typed after a flag. A list becomes comma-separated.
[[nodiscard]] std::string setting_text(const Json& value);

}  // namespace shardiff
