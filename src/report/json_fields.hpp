#pragma once

#include <type_traits>

#include "shardiff/config/json.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/report/entries.hpp"

// How typed data becomes JSON and back.
namespace shardiff {

template <class T>
concept IsOptional = requires(T value) { value.has_value(); };
template <class T>
concept IsKeyed = requires(T value) { std::string(value.begin()->first); };
template <class T>
concept IsList =
    !IsKeyed<T> && !std::is_same_v<T, std::string> && requires(T value) { value.begin(); };

template <class T>
Json to_json_value(T& value);
template <class T>
void from_json_value(const Json& json, T& value);

// Each struct has a function fields(field, entry), which names its members once for both of these.
class FieldWriter {
 public:
  // An ordered object copies all of its values each time it grows.
  FieldWriter() { json.get_ref<Json::object_t&>().reserve(kUsualFields); }

  static constexpr std::size_t kUsualFields = 16;
  Json json = Json::object();

  // An empty optional is left out.
  template <class T>
  void operator()(const char* key, T& value) {
    if constexpr (IsOptional<T>) {
      if (!value) return;
    }
    json[key] = to_json_value(value);
  }
  // An empty optional is null.
  void or_null(const char* key, auto& value) { json[key] = to_json_value(value); }
  // Left out if it is empty, zero or false.
  template <class T>
  void if_set(const char* key, T& value) {
    if constexpr (std::is_arithmetic_v<T>) {
      if (value != T{}) (*this)(key, value);
    } else {
      if (!value.empty()) (*this)(key, value);
    }
  }
  // Always written, but reports of an earlier release may lack it.
  void newer(const char* key, auto& value) { (*this)(key, value); }
};

class FieldReader {
 public:
  explicit FieldReader(const Json& json) : json_(json) {
    if (!json.is_object()) throw InputError("an object is expected, not {}", json.type_name());
  }

  template <class T>
  void operator()(const char* key, T& value) const {
    if (!IsOptional<T> && !json_.contains(key)) throw InputError("'{}' is missing", key);
    if_set(key, value);
  }
  void or_null(const char* key, auto& value) const { if_set(key, value); }
  void if_set(const char* key, auto& value) const {
    if (const auto found = json_.find(key); found != json_.end()) from_json_value(*found, value);
  }
  void newer(const char* key, auto& value) const { if_set(key, value); }

 private:
  const Json& json_;
};

template <class T>
Json to_json_value(T& value) {
  if constexpr (std::is_same_v<T, double>) {
    return json_number(value);
  } else if constexpr (std::is_enum_v<T>) {
    return word_for(value);
  } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string> ||
                       std::is_same_v<T, Json>) {
    return value;
  } else if constexpr (IsOptional<T>) {
    return value ? to_json_value(*value) : Json();
  } else if constexpr (IsKeyed<T>) {
    Json object = Json::object();
    for (auto& [key, item] : value) object[key] = to_json_value(item);
    return object;
  } else if constexpr (IsList<T>) {
    Json list = Json::array();
    for (auto& item : value) list.push_back(to_json_value(item));
    return list;
  } else {
    FieldWriter writer;
    fields(writer, value);
    return std::move(writer.json);
  }
}

template <class T>
void from_json_value(const Json& json, T& value) {
  if constexpr (std::is_same_v<T, double>) {
    value = number_from(json);
  } else if constexpr (std::is_enum_v<T>) {
    value = parse_word<T>(json.get<std::string>());
  } else if constexpr (std::is_arithmetic_v<T> || std::is_same_v<T, std::string> ||
                       std::is_same_v<T, Json>) {
    value = json.get<T>();
  } else if constexpr (IsOptional<T>) {
    if (!json.is_null()) from_json_value(json, value.emplace());
  } else if constexpr (IsKeyed<T>) {
    for (const auto& [key, item] : json.get_ref<const Json::object_t&>())
      from_json_value(item, value.insert(value.end(), {key, {}})->second);
  } else if constexpr (IsList<T>) {
    const auto& items = json.get_ref<const Json::array_t&>();
    if constexpr (requires { value.resize(0); }) value.resize(items.size());
    for (std::size_t i = 0; i < value.size(); ++i) from_json_value(json.at(i), value[i]);
  } else {
    const FieldReader reader(json);
    fields(reader, value);
  }
}

}  // namespace shardiff
