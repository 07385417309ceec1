#include "shardiff/config/values.hpp"

#include <fmt/ranges.h>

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
    throw InputError("kernels do not run in {}: use fp32, tf32, fp16, bf16, e4m3 or e5m2",
                     name_of(out));
  }
}

void parse_value(const std::string& text, Allowance& out) {
  out = lower_case(text) == "tf32" ? kAllowTf32 : Allowance{parse_word<Cause>(text)};
}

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

void parse_value(const std::string& text, Parameter& out) {
  const Strings fields = split(text, ':');
  if (fields.size() != 3 || fields[0].empty()) {
    throw InputError("'{}' is not NAME:SHAPE:PLACEMENT, such as weight:6x2:dim0", text);
  }
  out.name = fields[0];
  for (const auto& extent : split(lower_case(fields[1]), 'x'))
    parse_value(extent, out.shape.emplace_back());
  parse_value(fields[2], out.placement);
  const std::size_t needed = out.placement == Holding::dim1 ? 2 : 1;
  if (out.shape.size() < needed || element_count(out.shape) == 0) {
    throw InputError("'{}' needs a shape of at least {} with positive sizes", text,
                     counted(static_cast<Index>(needed), "dimension"));
  }
}

Json value_json(const std::string& value) { return value.empty() ? Json() : Json(value); }

Json value_json(DType value) { return name_of(value); }

Json value_json(const Allowance& value) {
  return value.fewest_bits > 0 ? "tf32" : word_for(value.cause);
}

Json value_json(const Injection& value) {
  return word_for(value.cause) + (value.amount ? fmt::format("={}", *value.amount) : "");
}

Json value_json(const Parameter& value) {
  return fmt::format("{}:{}:{}", value.name, fmt::join(value.shape, "x"),
                     word_for(value.placement));
}

std::string setting_text(const Json& value) {
  if (value.is_number_float()) return fmt::format("{}", value.get<double>());
  if (!value.is_array()) return plain_text(value);
  Strings items;
  for (const auto& item : value) items.push_back(plain_text(item));
  return joined(items, ",");
}

}  // namespace shardiff
