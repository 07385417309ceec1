#include "shardiff/config/values.hpp"

#include <cmath>

#include "shardiff/numeric/error.hpp"

namespace shardiff {

void parse_value(const std::string& text, bool& out) {
  out = choose_word(text, {"false", "true", "off", "on", "no", "yes", "0", "1"}) % 2 == 1;
}

void parse_value(const std::string& text, Index& out) {
  const auto value = to_integer(text);
  if (!value) throw InputError("'{}' is not a whole number", text);
  out = *value;
}

void parse_value(const std::string& text, double& out) {
  const auto value = to_real(text);
  if (!value || !std::isfinite(*value)) throw InputError("'{}' is not a finite number", text);
  out = *value;
}

void parse_value(const std::string& text, std::string& out) { out = trimmed(text); }

void parse_value(const std::string& text, DType& out) {
  out = parse_dtype(text);
  if (!is_float(out) || out == DType::fp64) {
    throw InputError("{} is not supported here: use fp32, tf32, fp16, bf16, e4m3 or e5m2",
                     name_of(out));
  }
}

Json value_json(const std::string& value) { return value.empty() ? Json() : Json(value); }

Json value_json(DType value) { return name_of(value); }

std::string setting_text(const Json& value) {
  if (value.is_number_float()) return fmt::format("{}", value.get<double>());
  if (!value.is_array()) return plain_text(value);
  Strings items;
  for (const auto& item : value) items.push_back(plain_text(item));
  return joined(items, ",");
}

}  // namespace shardiff
