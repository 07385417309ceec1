#include "fault_map.hpp"

#include <algorithm>

namespace shardiff {

void add_strip(WrongMap& map, std::optional<IndexKind> of, Index number,
               const std::map<Index, bool>& is_wrong) {
  constexpr Index kMostCells = 128;
  constexpr std::size_t kMostStrips = 16;
  const Index cells = std::min(map.extent, kMostCells);
  std::vector<Index> held(cells);
  std::vector<Index> wrong(cells);
  for (const auto& [index, is] : is_wrong) {
    ++held[index * cells / map.extent];
    wrong[index * cells / map.extent] += is ? 1 : 0;
  }
  WrongMap::Strip strip{of, number, std::string(cells, '.')};
  for (Index cell = 0; cell < cells; ++cell) {
    if (held[cell] > 0)
      strip.cells[cell] =
          static_cast<char>('0' + (((9 * wrong[cell]) + held[cell] - 1) / held[cell]));
  }
  // A strip with a fault takes the place of one without.
  const auto is_clean = [](const WrongMap::Strip& each) {
    return each.cells.find_first_not_of("0.") == std::string::npos;
  };
  if (map.strips.size() == kMostStrips) {
    const auto clean = std::ranges::find_if(map.strips, is_clean);
    if (is_clean(strip) || clean == map.strips.end()) return;
    map.strips.erase(clean);
  }
  map.strips.push_back(std::move(strip));
}

}  // namespace shardiff
