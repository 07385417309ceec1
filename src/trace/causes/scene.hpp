#pragma once

#include <algorithm>

#include "../outcome.hpp"
#include "../standing.hpp"
#include "../starts.hpp"

// What a hypothesis about a fault may look at.
namespace shardiff {

struct Scene {
  const Matcher& matcher;
  const Standings& standings;
  const std::array<PieceIndex, 2>& pieces;
  const std::vector<SharedParameter>& parameters;
  Index step;

  [[nodiscard]] const SharedParameter& parameter(const std::string& name) const;
  // A gradient or an update on both sides. Before step 0 it is the start.
  [[nodiscard]] std::array<Whole, 2> wholes(const SharedParameter& parameter, EndPiece::Kind kind,
                                            Index in_step, bool unclipped = true) const;
};

// At most `most` of them, evenly spread, with the first and the last.
[[nodiscard]] std::vector<Index> spread_over(const std::vector<Index>& numbers, std::size_t most);

// The key with the largest count. There must be one.
template <class Key>
const std::pair<const Key, Index>& commonest(const std::map<Key, Index>& counts) {
  return *std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; });
}

[[nodiscard]] inline bool is_inside(const std::string& module, const std::string& outer) {
  return (shown_name(module) + '.').starts_with(shown_name(outer) + '.') || outer == shown_name("");
}

}  // namespace shardiff
