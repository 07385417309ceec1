#include "shardiff/diff/join.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

using LayoutKind = Layout::Kind;

// The one dimension in which pieces differ from the full shape, or -1 if they all have it.
int differing_dimension(const Shape& full, const std::vector<Piece>& pieces) {
  int found = -1;
  for (const auto& piece : pieces) {
    const Shape& shape = piece.tensor.shape();
    bool fits = shape.size() == full.size();
    for (int dim = 0; fits && dim < std::ssize(full); ++dim) {
      if (shape[dim] == full[dim]) continue;
      fits = found < 0 || found == dim;
      found = dim;
    }
    if (!fits) {
      throw InputError(
          "rank {} has the shape {}, which is no shard of {}. For flat shards, give --layout "
          "NAME=flat",
          piece.rank, shape_text(shape), shape_text(full));
    }
  }
  return found;
}

// Each rank holds its part of every section, one after another.
Tensor join_fused(const std::vector<Tensor>& shards, const Layout& layout) {
  const Index total = std::accumulate(layout.sections.begin(), layout.sections.end(), Index{0});
  std::vector<Tensor> parts;
  Index before = 0;
  for (const Index section : layout.sections) {
    for (const auto& shard : shards) {
      const Index extent = shard.extent(layout.dim);
      if (extent * section % total != 0) {
        throw InputError("a shard of {} cannot be cut in the ratio {}", extent,
                         fmt::join(layout.sections, ":"));
      }
      parts.push_back(
          slice(shard, layout.dim, {extent * before / total, extent * section / total}));
    }
    before += section;
  }
  return concatenate(parts, layout.dim);
}

void add_copy(Joined& joined, Index rank, const Tensor& tensor) {
  // Only the first is tested: where many replicas disagree, testing every pair would be quadratic.
  if (joined.copies.empty() || !bitwise_equal(joined.tensor(), tensor))
    joined.copies.push_back({rank, tensor});
}

// Consecutive ranks fill one copy; any further ranks hold further copies.
void join_shards(Joined& joined, const Shape& full) {
  const bool flat = joined.layout.kind == LayoutKind::flat;
  const int dim = joined.layout.dim;
  const Index extent = flat ? element_count(full) : full[dim];
  std::vector<Tensor> group;
  Index filled_to = 0;
  Index first_rank = 0;
  for (auto& piece : joined.pieces) {
    if (flat) piece.tensor = piece.tensor.flattened();
    if (group.empty()) first_rank = piece.rank;
    const Index size = piece.tensor.extent(dim);
    piece.range = {filled_to, flat ? std::min(size, extent - filled_to) : size};
    if (size == 0 && group.empty() && !joined.copies.empty()) continue;
    group.push_back(slice(piece.tensor, dim, {0, piece.range.size}));
    filled_to += piece.range.size;
    if (filled_to != extent) continue;
    add_copy(joined, first_rank,
             joined.layout.kind == LayoutKind::fused ? join_fused(group, joined.layout)
                                                     : concatenate(group, dim).reshaped(full));
    group.clear();
    filled_to = 0;
  }
  // Flat shards of a tiny tensor end in ranks that hold padding alone.
  if (!group.empty() && (!flat || joined.copies.empty())) {
    throw InputError(
        "its shards add up to {} along dimension {}, and the full size is {}. Is a rank's file "
        "missing or repeated?",
        filled_to, dim, extent);
  }
}

// A flat shard group is as long as it takes to hold the tensor, or, where the last ranks hold only
// padding, the next length that divides the number of ranks and is not followed by more padding.
void drop_padding_ranks(std::vector<Piece>& pieces, Index elements, Index known_group) {
  const Index each = pieces.front().tensor.size();
  if (each == 0 ||
      std::ranges::any_of(pieces, [&](const Piece& piece) { return piece.tensor.size() != each; }))
    return;
  const Index needed = ceil_div(elements, each);
  auto group = std::max<Index>({needed, known_group, 1});

  while (known_group == 0 && group < std::ssize(pieces) &&
         (std::ssize(pieces) % group != 0 ||
          (each < 8 && is_blank(pieces[group].tensor) && !is_blank(pieces[0].tensor))))
    ++group;
  Index position = 0;
  std::erase_if(pieces,
                [&](const Piece&) { return position++ % group >= std::max<Index>(needed, 1); });
}

Layout resolve_layout(const Shape& full, const std::vector<Piece>& pieces,
                      const std::optional<Layout>& given) {
  if (given && given->kind == LayoutKind::flat) return *given;
  const int differing = differing_dimension(full, pieces);
  if (!given) return differing < 0 ? Layout{} : Layout{LayoutKind::dim, differing};
  Layout layout = *given;
  if (layout.kind == LayoutKind::fused) layout.dim = std::max(differing, 0);
  if (layout.dim < 0) layout.dim += static_cast<int>(full.size());
  const bool whole = layout.kind == LayoutKind::replica || layout.kind == LayoutKind::partial;
  const bool has_dim = layout.dim >= 0 && layout.dim < std::ssize(full);
  if (whole ? differing >= 0 : !has_dim || (differing >= 0 && differing != layout.dim)) {
    throw InputError("the layout {} does not fit the shapes {} and {}", layout_text(*given),
                     shape_text(full), shape_text(pieces.front().tensor.shape()));
  }
  return layout;
}

}  // namespace

std::vector<Tensor> Joined::held_tensors() const {
  std::vector<Tensor> tensors(pieces.size());
  std::ranges::transform(pieces, tensors.begin(), &Piece::tensor);
  return tensors;
}

std::vector<Piece> pieces_of(const std::vector<TensorMap>& ranks, const std::string& name) {
  std::vector<Piece> pieces;
  for (Index rank = 0; rank < std::ssize(ranks); ++rank) {
    if (const auto found = ranks[rank].find(name); found != ranks[rank].end())
      pieces.push_back({rank, found->second, {}});
  }
  return pieces;
}

Joined join(const std::string& name, const Shape& full, std::vector<Piece> pieces,
            const std::optional<Layout>& layout) {
  try {
    const DType dtype = pieces.front().tensor.dtype();
    for (auto& piece : pieces) {
      if (piece.tensor.dtype() != dtype) {
        throw InputError("rank {} holds it in {} and rank {} in {}. Save one dtype",
                         pieces.front().rank, name_of(dtype), piece.rank,
                         name_of(piece.tensor.dtype()));
      }
    }
    Joined joined{resolve_layout(full, pieces, layout), std::move(pieces), {}};
    if (joined.layout.kind == LayoutKind::replica) {
      for (const auto& piece : joined.pieces) add_copy(joined, piece.rank, piece.tensor);
    } else if (joined.layout.kind == LayoutKind::partial) {
      if (!is_float(dtype)) throw InputError("partial sums must be floating-point");
      add_copy(joined, 0, summed(joined.held_tensors(), dtype));
    } else {
      if (joined.layout.kind == LayoutKind::flat)
        drop_padding_ranks(joined.pieces, element_count(full), joined.layout.group);
      join_shards(joined, full);
    }
    return joined;
  } catch (const InputError& error) {
    throw InputError("cannot join '{}': {}", name, error.what());
  }
}

Difference furthest_difference(const Tensor& expected, const Joined& actual, Tolerance tolerance) {
  std::vector<Difference> all;
  all.reserve(actual.copies.size());
  for (const auto& copy : actual.copies)
    all.push_back(difference(expected, copy.tensor, tolerance));
  return std::ranges::max(all, {},
                          [](const Difference& d) { return std::pair(d.mismatched, d.different); });
}

}  // namespace shardiff
