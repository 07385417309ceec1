#pragma once

#include <cstdlib>

#include "../support.hpp"
#include "shardiff/io/tensor_file.hpp"
#include "shardiff/numeric/hash.hpp"
#include "shardiff/numeric/views.hpp"

// Damaging files at random, and reading what is left.
namespace shardiff {

inline std::string test_data(const std::string& name) {
  const char* folder = std::getenv("SHARDIFF_TEST_DATA");
  return fmt::format("{}/{}", folder != nullptr ? folder : "tests/data", name);
}

// In a buffer of exactly its size, so that a sanitizer sees any read past the end.
inline Bytes bytes_from(const std::string& text) {
  const auto owner = std::make_shared<std::vector<char>>(text.begin(), text.end());
  return {{owner, reinterpret_cast<const std::byte*>(owner->data())}, std::ssize(text)};
}

inline std::string mutated(std::string text, Dice& dice) {
  for (Index change = dice.between(1, 4); change > 0 && !text.empty(); --change) {
    const auto at = static_cast<std::size_t>(dice.between(0, std::ssize(text) - 1));
    const Index kind = dice.between(0, 9);
    if (kind == 0) text.resize(at);
    if (kind == 1) text.insert(at, text.substr(at / 2, 8));
    if (kind == 2) text.replace(at, 4, "\xff\xff\xff\x7f");
    if (kind > 2)
      text[at] = static_cast<char>(kind > 6 ? dice.between('0', '9') : dice.between(0, 255));
  }
  return text;
}

// Whether a file was read. Anything but a refusal escapes, and fails the test.
inline bool reads(const std::function<TensorFile()>& parse) {
  try {
    for (const auto& [name, tensor] : parse().tensors)
      std::ignore = hash_of(
          slice(tensor.flattened(), 0,
                {std::max<Index>(tensor.size() - 4096, 0), std::min<Index>(tensor.size(), 4096)}));
    return true;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace shardiff
