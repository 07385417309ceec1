#include "shardiff/config/json.hpp"

#include <algorithm>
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

// Receives the parser's events. The library's own builder takes quadratic time over many keys or
// cases, and keeps the last of two equal keys without a word.
class JsonBuilder {
 public:
  explicit JsonBuilder(std::string_view source) : source_(source) {}

  Json root;

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(Json::binary_t& value) { return add(std::move(value)); }
  bool start_object(std::size_t /*size*/) { return open(Json::object()); }
  bool start_array(std::size_t /*size*/) { return open(Json::array()); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(std::string& name) {
    Container& object = open_.back();
    if (!object.keys.insert(name).second)
      throw InputError("{} has the key {} twice: remove one", source_, json_text(name));
    auto& members = object.value.get_ref<Json::object_t&>();
    // Their keys are const, so growing by itself would copy every value, however deep.
    if (members.size() == members.capacity()) {
      Json::object_t grown;
      grown.reserve((2 * members.size()) + 8);
      for (auto& [known, value] : members) grown.emplace_back(known, std::move(value));
      members.swap(grown);
    }
    members.emplace_back(std::move(name), nullptr);
    return true;
  }

  [[noreturn]] bool parse_error(std::size_t /*at*/, const std::string& /*token*/,
                                const Json::exception& error) const {
    // The library ends by quoting what it last read, which may not be text at all.
    std::string_view reason = error.what();
    reason = reason.substr(0, reason.find("; last read"));
    throw InputError("{} is not valid UTF-8 JSON: {}", source_,
                     reason.substr(reason.find(']') + 2));
  }

 private:
  struct Container {
    Json value;
    std::set<std::string> keys;
  };

  bool add(Json value) {
    if (open_.empty()) {
      root = std::move(value);
    } else if (Json& parent = open_.back().value; parent.is_array()) {
      parent.push_back(std::move(value));
    } else {
      parent.back() = std::move(value);
    }
    return true;
  }

  bool open(Json container) {
    if (open_.size() > kMaxNesting)
      throw InputError("{} is nested deeper than {} levels", source_, kMaxNesting);
    open_.push_back({std::move(container), {}});
    return true;
  }

  bool close() {
    Json value = std::move(open_.back().value);
    open_.pop_back();
    return add(std::move(value));
  }

  std::string_view source_;
  std::vector<Container> open_;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  if (trimmed(text).empty()) throw InputError("{} is empty", source);
  JsonBuilder builder(source);
  Json::sax_parse(without_trailing_commas(text), &builder, Json::input_format_t::json, true, true);
  return std::move(builder.root);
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
