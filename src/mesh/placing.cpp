#include "placing.hpp"

#include <algorithm>
#include <map>

#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {
namespace {

// The one dimension in which held differ from the full shape, or -1 if they all have it.
int differing_dimension(const Shape& full, const std::vector<Chunk>& held) {
  int found = -1;
  for (const auto& each : held) {
    const Shape& shape = each.tensor.shape();
    bool fits = shape.size() == full.size();
    for (int dim = 0; fits && dim < std::ssize(full); ++dim) {
      if (shape[dim] == full[dim]) continue;
      fits = found < 0 || found == dim;
      found = dim;
    }
    if (!fits) {
      throw InputError(
          "rank {} has the shape {}, which is no shard of {}. {}", each.rank, shape_text(shape),
          shape_text(full),
          shape.size() == full.size()
              ? "For shards of two dimensions, give --mesh and --layout NAME=dim:0/dim:1"
              : "For flat shards, give --layout NAME=flat");
    }
  }
  return found;
}

// A flat shard group is as long as it takes to hold the tensor, or, where the last ranks hold only
// padding, the next length that divides the number of ranks and is not followed by more padding.
void drop_padding_ranks(std::vector<Chunk>& held, Index elements, Index known_group) {
  const Index each = held.front().tensor.size();
  if (each == 0 ||
      std::ranges::any_of(held, [&](const Chunk& other) { return other.tensor.size() != each; }))
    return;
  const Index needed = ceil_div(elements, each);
  auto group = std::max<Index>({needed, known_group, 1});

  while (known_group == 0 && group < std::ssize(held) &&
         (std::ssize(held) % group != 0 ||
          (each < 8 && is_blank(held[group].tensor) && !is_blank(held[0].tensor))))
    ++group;
  Index position = 0;
  std::erase_if(held,
                [&](const Chunk&) { return position++ % group >= std::max<Index>(needed, 1); });
}

// Consecutive ranks fill one copy; any further ranks hold further copies.
std::vector<CopyChunks> place_in_runs(Index extent, const Placement& placement,
                                      std::vector<Chunk>& held) {
  const bool flat = placement.kind == Placement::Kind::flat;
  std::vector<CopyChunks> copies;
  std::vector<Chunk> open;
  Index end = 0;
  for (auto& each : held) {
    Index& size = each.sizes[placement.dim];
    if (size == 0 && open.empty() && !copies.empty()) continue;
    if (flat) size = std::min(size, extent - end);
    each.offsets[placement.dim] = end;
    open.push_back(each);
    end += size;
    if (end != extent) continue;
    copies.push_back({std::exchange(open, {})});
    end = 0;
  }
  // Flat shards may end in ranks that hold padding alone. Otherwise assembling says what is wrong.
  if (!open.empty() && (!flat || copies.empty())) copies.push_back({open});
  return copies;
}

// The first rank that differs from `rank` only along the axes whose placements are `free`.
Index first_rank_along(const Layout& layout, Index rank, const auto& free) {
  for (std::size_t i = 0; i < layout.placements.size(); ++i) {
    if (free(layout.placements[i])) rank = layout.mesh.axes()[i].leader(rank);
  }
  return rank;
}

// The ranks that cut a dimension follow each other along it in the order of their numbers.
std::vector<CopyChunks> place_on_mesh(const Shape& full, const Layout& layout,
                                      std::vector<Chunk>& held) {
  using enum Placement::Kind;
  if (std::ssize(held) != layout.mesh.size() || held.back().rank >= layout.mesh.size())
    throw InputError("the mesh has {}, and {} hold it", counted(layout.mesh.size(), "rank"),
                     held.size());
  const auto cuts = [](const Placement& p) { return p.kind != replicate && p.kind != partial; };
  for (int dim = 0; dim < std::ssize(full); ++dim) {
    std::map<Index, Index> ends;
    for (auto& each : held) {
      Index& end = ends[first_rank_along(
          layout, each.rank, [&](const Placement& p) { return cuts(p) && p.dim == dim; })];
      each.offsets[dim] = end;
      if (layout.overall().kind == flat)
        each.sizes[dim] = std::min(each.sizes[dim], full[dim] - end);
      end += each.sizes[dim];
    }
  }
  std::map<Index, std::map<Index, std::vector<Chunk>>> by_copy_and_term;
  for (const auto& each : held) {
    const Index copy =
        first_rank_along(layout, each.rank, [](const Placement& p) { return p.kind != replicate; });
    by_copy_and_term[copy][first_rank_along(layout, each.rank, cuts)].push_back(each);
  }
  std::vector<CopyChunks> copies;
  for (const auto& [copy, terms] : by_copy_and_term) {
    copies.emplace_back();
    for (const auto& [term, its_chunks] : terms) copies.back().push_back(its_chunks);
  }
  return copies;
}

}  // namespace

Layout resolve_layout(const Shape& full, const std::vector<Chunk>& held,
                      const std::optional<Layout>& given) {
  using enum Placement::Kind;
  if (!given) {
    const int differing = differing_dimension(full, held);
    return differing < 0 ? Layout{} : Layout::of(shard, differing);
  }
  if (given->overall().kind == flat) return *given;
  Layout layout = *given;
  std::vector<bool> is_cut(full.size());
  bool fits = true;
  for (auto& placement : layout.placements) {
    if (placement.kind == fused) placement.dim = std::max(differing_dimension(full, held), 0);
    if (placement.kind != fused && placement.kind != shard) continue;
    if (placement.dim < 0) placement.dim += static_cast<int>(full.size());
    fits = fits && placement.dim >= 0 && placement.dim < std::ssize(full);
    if (fits) is_cut[placement.dim] = true;
  }
  for (const auto& each : held) {
    const Shape& shape = each.tensor.shape();
    fits = fits && shape.size() == full.size();
    for (std::size_t dim = 0; fits && dim < full.size(); ++dim)
      fits = is_cut[dim] || shape[dim] == full[dim];
    if (!fits) {
      throw InputError("the layout {} does not fit the shapes {} and {}", layout_text(*given),
                       shape_text(full), shape_text(shape));
    }
  }
  return layout;
}

std::vector<CopyChunks> place_chunks(const Shape& full, const Layout& layout,
                                     std::vector<Chunk>& held) {
  using enum Placement::Kind;
  const Placement overall = layout.overall();
  for (auto& each : held) {
    if (overall.kind == flat) each.tensor = each.tensor.flattened();
    each.sizes = each.tensor.shape();
    each.offsets.assign(each.sizes.size(), 0);
  }
  // Flat shards of a tiny tensor end before their axis does, so their sizes say where a copy ends.
  const bool flat_runs = overall.kind == flat && layout.placements.back().kind == flat;
  const auto& axes = layout.mesh.axes();
  if (flat_runs) drop_padding_ranks(held, element_count(full), axes.empty() ? 0 : axes.back().size);
  const Shape whole = overall.kind == flat ? Shape{element_count(full)} : full;
  if (!axes.empty() && !flat_runs) return place_on_mesh(whole, layout, held);
  if (overall.kind != replicate && overall.kind != partial)
    return place_in_runs(whole[overall.dim], overall, held);
  std::vector<CopyChunks> copies;
  for (const auto& each : held) {
    if (overall.kind == replicate || copies.empty()) copies.emplace_back();
    copies.back().push_back({each});
  }
  return copies;
}

}  // namespace shardiff
