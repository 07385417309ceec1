#pragma once

#include <any>
#include <cmath>
#include <string>
#include <vector>

#include "shardiff/config/values.hpp"

namespace shardiff {

// The headings of --help, in its order. Options of the last two can be given to one side alone.
enum class Topic : std::uint8_t {
  none,
  sizes,
  inputs,
  sharding,
  formula,
  backend,
  processes,
  judgement,
  study,
  gemm,
  kernels
};
template <>
inline Strings spellings<Topic>() {
  return {"",          "Sizes",     "Inputs", "Sharding", "Formula", "Backend",
          "Processes", "Judgement", "Study",  "GEMM",     "Kernels"};
}

struct Limits {
  double least = -HUGE_VAL;
  double most = HUGE_VAL;
};
inline constexpr Limits kSizeLimits{1, 1e15};
inline constexpr Limits kMagnitudeLimits{0, 1e30};

// An option of any type. Its key is both a flag and a key of a config.
struct AnyOption {
  std::string_view key;
  Topic topic;
  std::string_view help;
  Limits limits;
  std::any (*parse)(const std::string& text);
  Json (*json)(const std::any& value);  // null stands for "not set"
  std::string (*value_name)();          // for --help; empty for a switch
  bool is_list;
  std::any fallback;

  [[nodiscard]] bool per_side() const { return topic >= Topic::gemm; }
};
using Options = std::vector<const AnyOption*>;

template <class T>
std::string value_name_of() {
  if constexpr (requires { T{}.has_value(); }) {
    return value_name_of<typename T::value_type>();
  } else if constexpr (std::is_same_v<T, bool>) {
    return "";
  } else if constexpr (std::is_same_v<T, DType>) {
    return "DTYPE";
  } else if constexpr (std::is_enum_v<T>) {
    return joined(spellings<T>(), "|");
  } else if constexpr (std::is_arithmetic_v<T>) {
    return std::is_integral_v<T> ? "N" : "X";
  } else {
    return "TEXT";
  }
}

template <class T>
inline constexpr bool kIsList = false;
template <class T>
inline constexpr bool kIsList<std::vector<T>> = true;

// Each is a constant beside the code that it steers, and a Case is asked for it by that constant.
template <class T>
struct Option : AnyOption {
  Option(std::string_view its_key, Topic its_topic, T its_default, std::string_view its_help,
         Limits its_limits = {}) noexcept
      : AnyOption{its_key,          its_topic,  its_help,
                  its_limits,       parsed,     as_json,
                  value_name_of<T>, kIsList<T>, std::move(its_default)} {}

 private:
  static std::any parsed(const std::string& text) {
    T value{};
    parse_value(text, value);
    return value;
  }
  static Json as_json(const std::any& value) { return value_json(std::any_cast<const T&>(value)); }
};

// The lists' options in order, each once.
[[nodiscard]] Options merged(const std::vector<Options>& lists);

}  // namespace shardiff
