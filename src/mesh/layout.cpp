#include "shardiff/mesh/layout.hpp"

#include <fmt/ranges.h>

#include <algorithm>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/tensor.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {
namespace {

using PlacementKind = Placement::Kind;

Placement parse_placement(const std::string& text) {
  const std::string word = lower_case(trimmed(text));
  if (word == "replica") return {};
  if (word == "partial") return {PlacementKind::partial};
  if (word == "flat") return {PlacementKind::flat};
  const std::string argument = word.substr(word.find(':') + 1);
  const Index dim = to_integer(argument).value_or(kMaxDimensions);
  if (word.starts_with("dim:") && dim < Index{kMaxDimensions} && dim >= -Index{kMaxDimensions}) {
    return {PlacementKind::shard, static_cast<int>(dim)};
  }
  Placement fused{PlacementKind::fused};
  for (const auto& size : split(argument, ','))
    fused.sections.push_back(to_integer(size).value_or(0));
  const auto sensible = [](Index size) { return size > 0 && size < Index{1} << 24; };
  if (word.starts_with("fused:") && !fused.sections.empty() &&
      std::ranges::all_of(fused.sections, sensible))
    return fused;
  throw InputError("'{}' is not a layout: use replica, partial, dim:D, fused:A,B,C or flat", text);
}

std::string placement_text(const Placement& placement) {
  switch (placement.kind) {
    case PlacementKind::partial:
      return "partial";
    case PlacementKind::flat:
      return "flat";
    case PlacementKind::shard:
      return fmt::format("dim:{}", placement.dim);
    case PlacementKind::fused:
      return fmt::format("fused:{}", fmt::join(placement.sections, ","));
    default:
      return "replica";
  }
}

}  // namespace

Placement Layout::overall() const {
  Placement overall;
  for (const auto& placement : placements) {
    if (placement.kind == PlacementKind::replicate) continue;
    const bool alike = placement.kind == overall.kind && placement.dim == overall.dim;
    if (overall.kind != PlacementKind::replicate && !alike) return {PlacementKind::blocks};
    overall = placement;
  }
  return overall;
}

Index Layout::partial_terms() const {
  Index terms = 1;
  for (std::size_t i = 0; i < mesh.axes().size(); ++i)
    terms *= placements[i].kind == PlacementKind::partial ? mesh.axes()[i].size : 1;
  return terms;
}

Layout parse_layout(const std::string& text, const Mesh& mesh) {
  const Strings words = split(text, '/');
  if (words.size() <= 1) return {{parse_placement(text)}};
  if (words.size() != mesh.axes().size()) {
    throw InputError("the layout '{}' needs a --mesh with {} axes, such as dp=2,tp=4", text,
                     words.size());
  }
  Layout layout{{}, mesh};
  for (const auto& word : words) layout.placements.push_back(parse_placement(word));
  const auto count = [&](PlacementKind kind) {
    return std::ranges::count(layout.placements, kind, &Placement::kind);
  };
  if (count(PlacementKind::flat) + count(PlacementKind::fused) > 0 &&
      count(PlacementKind::replicate) + 1 < std::ssize(words)) {
    throw InputError("the layout '{}': flat and fused go with replica on the other axes", text);
  }
  return layout;
}

std::string layout_text(const Layout& layout) {
  // Flat shards are one run of elements however many copies there are.
  if (layout.overall().kind == PlacementKind::flat) return placement_text(layout.overall());
  Strings words;
  for (const auto& placement : layout.placements) words.push_back(placement_text(placement));
  return joined(words, "/");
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
