#include "shardiff/report/privacy.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>

#include "shardiff/numeric/text.hpp"

namespace shardiff {
namespace {

Strings private_names() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  Strings names{host.data()};
  for (const char* variable : {"USER", "LOGNAME", "HOME"}) {
    if (const char* value = std::getenv(variable))
      names.push_back((std::filesystem::path(value) / "").parent_path().filename());
  }
  std::erase(names, "");
  return names;
}

// As in pytest-of-alice, but not in malice.
void hide_word(std::string& text, const std::string& word) {
  for (auto at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) {
    if (!is_alphanumeric_at(text, at - 1) && !is_alphanumeric_at(text, at + word.size()))
      text.replace(at, word.size(), "_");
  }
}

}  // namespace

std::string public_path(const std::string& path) {
  static const Strings hidden = private_names();
  Strings parts = split(path, '/');
  if (parts.size() < 2) return path;
  const bool outside = parts.front().empty() || parts.front().starts_with('~') ||
                       std::ranges::count(parts, "..") > 0;
  std::erase(parts, "");
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const bool home = i > 0 && (parts[i - 1] == "home" || parts[i - 1] == "Users");
    if (home) parts[i] = "_";
    for (const auto& name : hidden) hide_word(parts[i], name);
  }
  if (outside && parts.size() > 2) parts.erase(parts.begin(), parts.end() - 2);
  return joined(parts, "/");
}

std::string public_text(const std::string& message) {
  Strings words = split(message, ' ');
  std::ranges::transform(words, words.begin(), public_path);
  return joined(words, " ");
}

Json with_public_paths(Json json, bool holds_paths) {
  if (json.is_string() && holds_paths) return public_path(json);
  if (!json.is_structured()) return json;
  for (const auto& item : json.items())
    item.value() = with_public_paths(item.value(), holds_paths || item.key() == "inputs");
  return json;
}

void hide_token_ids(const std::set<Index>& vocabulary, JudgedBody& body) {
  for (auto& tensor : body.tensors) {
    if (std::ranges::none_of(tensor.shape,
                             [&](Index extent) { return vocabulary.contains(extent); }))
      continue;
    tensor.map.reset();
    if (tensor.bitwise) tensor.bitwise->first_at.reset();
    if (tensor.tolerance)
      tensor.tolerance->max_abs_at = tensor.tolerance->max_rel_at = std::nullopt;
    for (auto* side : {&tensor.error.unsharded, &tensor.error.sharded}) {
      if (!*side) continue;
      (*side)->max_at.reset();
      if (auto& place = (*side)->location)
        place = {place->elements, place->ranks, {}, {}, counted(place->elements, "element")};
    }
  }
}

}  // namespace shardiff
