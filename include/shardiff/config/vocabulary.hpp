#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "shardiff/numeric/text.hpp"

// The words that flags and reports use. Each enumeration lists its spellings in its own order.
namespace shardiff {

template <class Enum>
Strings spellings();

// The position of `text` among `words`, whatever its case and with _ for -.
[[nodiscard]] std::size_t choose_word(std::string_view text, const Strings& words);

template <class Enum>
[[nodiscard]] std::string word_for(Enum value) {
  static const Strings words = spellings<Enum>();
  return words[static_cast<std::size_t>(value)];
}

template <class Enum>
[[nodiscard]] Enum parse_word(std::string_view text) {
  return static_cast<Enum>(choose_word(text, spellings<Enum>()));
}

}  // namespace shardiff
