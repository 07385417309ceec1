#include "shardiff/config/vocabulary.hpp"

#include <algorithm>

#include "shardiff/numeric/error.hpp"

namespace shardiff {

std::size_t choose_word(std::string_view text, const Strings& words) {
  const auto plain = [](std::string_view spelling) {
    std::string result = lower_case(trimmed(spelling));
    std::ranges::replace(result, '_', '-');
    return result;
  };
  const std::string word = plain(text);
  const auto found = std::ranges::find(words, word, plain);
  if (found == words.end()) {
    throw InputError("'{}' is not one of {}.{}", text, joined(words, ", "),
                     suggestion(word, words));
  }
  return static_cast<std::size_t>(found - words.begin());
}

}  // namespace shardiff
