#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/numeric/dtype.hpp"

namespace shardiff {

// How ranks hold one logical tensor.
struct Layout {
  enum class Kind : std::uint8_t { replica, partial, dim, fused, flat };
  Kind kind = Kind::replica;
  int dim = 0;
  Index group = 0;  // ranks that share one copy of a flat tensor; 0 to tell from the sizes
  std::vector<Index> sections{};  // of a fused tensor, as sizes or as ratios
};
using Layouts = std::map<std::string, Layout>;  // by name, or by a pattern with * and ?

[[nodiscard]] Layout parse_layout(const std::string& text);
[[nodiscard]] std::string layout_text(const Layout& layout);
[[nodiscard]] std::optional<Layout> layout_for(const Layouts& layouts, const std::string& name);

}  // namespace shardiff
