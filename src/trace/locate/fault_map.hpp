#pragma once

#include "shardiff/trace/step_judgement.hpp"

namespace shardiff {

// Adds a strip, unless the map has as many as a page can show. `is_wrong` has an entry for each
// index that the strip holds.
void add_strip(WrongMap& map, std::optional<IndexKind> of, Index number,
               const std::map<Index, bool>& is_wrong);

// For a strip that holds every index.
[[nodiscard]] std::map<Index, bool> marked(Index extent, const auto& wrong) {
  std::map<Index, bool> is_wrong;
  for (Index index = 0; index < extent; ++index)
    is_wrong.emplace_hint(is_wrong.end(), index, false);
  for (const Index index : wrong) is_wrong[index] = true;
  return is_wrong;
}

}  // namespace shardiff
