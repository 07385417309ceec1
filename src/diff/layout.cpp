#include "shardiff/diff/layout.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/tensor.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {

Layout parse_layout(const std::string& text) {
  const std::string word = lower_case(trimmed(text));
  if (word == "replica") return {};
  if (word == "partial") return {Layout::Kind::partial};
  if (word == "flat") return {Layout::Kind::flat};
  const std::string argument = word.substr(word.find(':') + 1);
  const Index dim = to_integer(argument).value_or(kMaxDimensions);
  if (word.starts_with("dim:") && dim < Index{kMaxDimensions} && dim >= -Index{kMaxDimensions}) {
    return {Layout::Kind::dim, static_cast<int>(dim)};
  }
  Layout fused{Layout::Kind::fused};
  for (const auto& size : split(argument, ','))
    fused.sections.push_back(to_integer(size).value_or(0));
  const auto sensible = [](Index size) { return size > 0 && size < Index{1} << 24; };
  if (word.starts_with("fused:") && !fused.sections.empty() &&
      std::ranges::all_of(fused.sections, sensible))
    return fused;
  throw InputError("'{}' is not a layout: use replica, partial, dim:D, fused:A,B,C or flat", text);
}

std::string layout_text(const Layout& layout) {
  switch (layout.kind) {
    case Layout::Kind::partial:
      return "partial";
    case Layout::Kind::flat:
      return "flat";
    case Layout::Kind::dim:
      return fmt::format("dim:{}", layout.dim);
    case Layout::Kind::fused:
      return fmt::format("fused:{}", fmt::join(layout.sections, ","));
    default:
      return "replica";
  }
}

std::optional<Layout> layout_for(const Layouts& layouts, const std::string& name) {
  if (const auto exact = layouts.find(name); exact != layouts.end()) return exact->second;
  for (const auto& [pattern, layout] : layouts) {
    if (pattern.find_first_of("*?[") != std::string::npos && name_matches(pattern, name))
      return layout;
  }
  return std::nullopt;
}

}  // namespace shardiff
