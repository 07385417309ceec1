#include "shardiff/config/vocabulary.hpp"

#include <algorithm>

#include "shardiff/numeric/error.hpp"

namespace shardiff {

std::size_t choose_word(std::string_view text, const Strings& words) {
  std::string word = lower_case(trimmed(text));
  std::ranges::replace(word, '_', '-');
  const auto found = std::ranges::find(words, word);
  if (found == words.end()) {
    throw InputError("'{}' is not one of {}.{}", text, joined(words, ", "),
                     suggestion(word, words));
  }
  return static_cast<std::size_t>(found - words.begin());
}

}  // namespace shardiff
