#include "shardiff/config/json.hpp"

#include <cmath>
#include <set>
#include <vector>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {
namespace {

// Blanks each comma that only space or comments part from a closing bracket. The JSON library
// gained this as an option after the version that Debian ships.
std::string without_trailing_commas(std::string_view source) {
  std::string text(source);
  auto comma = std::string::npos;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '/' && i + 1 < text.size()) {
      const std::string_view close = text[i + 1] == '*' ? "*/" : "\n";
      i = std::min(text.find(close, i + 2), text.size()) + close.size() - 1;
    } else if (c != ' ' && c != '\t' && c != '\r' && c != '\n') {
      if ((c == '}' || c == ']') && comma != std::string::npos) text[comma] = ' ';
      comma = c == ',' ? i : std::string::npos;
      if (c != '"') continue;
      for (++i; i < text.size() && text[i] != '"'; ++i) i += text[i] == '\\' ? 1 : 0;
    }
  }
  return text;
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  std::vector<std::set<std::string>> open_objects;
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > kMaxNesting)
      throw InputError("{} is nested deeper than {} levels", source, kMaxNesting);
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event == Json::parse_event_t::key &&
        !open_objects.back().insert(parsed.get<std::string>()).second) {
      throw InputError("{} has the key {} twice: remove one", source, json_text(parsed));
    }
    return true;
  };
  try {
    return Json::parse(without_trailing_commas(text), watch, true, true);
  } catch (const Json::exception& error) {
    // The library ends by quoting what it last read, which may not be text at all.
    std::string_view reason = error.what();
    reason = reason.substr(0, reason.find("; last read"));
    throw InputError("{} is not valid UTF-8 JSON: {}", source, reason.substr(reason.find(']') + 2));
  }
}

std::string json_text(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json json_number(double value) {
  if (std::isnan(value)) return "nan";
  if (std::isinf(value)) return value > 0 ? "inf" : "-inf";
  return value;
}

double number_from(const Json& json) {
  return json.is_string() ? to_real(json.get<std::string>()).value_or(NAN) : json.get<double>();
}

std::string plain_text(const Json& json) {
  return json.is_string() ? json.get<std::string>() : json_text(json);
}

}  // namespace shardiff
