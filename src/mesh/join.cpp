#include "shardiff/mesh/join.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <numeric>

#include "placing.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

void require_one_dtype(const std::vector<Chunk>& held) {
  const DType dtype = held.front().tensor.dtype();
  for (const auto& each : held) {
    if (each.tensor.dtype() == dtype) continue;
    throw InputError("rank {} holds it in {} and rank {} in {}. Save one dtype", held.front().rank,
                     name_of(dtype), each.rank, name_of(each.tensor.dtype()));
  }
}

// Each rank holds its part of every section, one after another.
Tensor join_fused(const std::vector<Chunk>& shards, const Placement& fused) {
  const Index total = std::accumulate(fused.sections.begin(), fused.sections.end(), Index{0});
  std::vector<Tensor> parts;
  Index before = 0;
  for (const Index section : fused.sections) {
    for (const auto& shard : shards) {
      const Index extent = shard.tensor.extent(fused.dim);
      if (extent * section % total != 0) {
        throw InputError("a shard of {} cannot be cut in the ratio {}", extent,
                         fmt::join(fused.sections, ":"));
      }
      parts.push_back(
          slice(shard.tensor, fused.dim, {extent * before / total, extent * section / total}));
    }
    before += section;
  }
  return concatenate(parts, fused.dim);
}

Tensor whole_tensor(const Shape& full, const Placement& placement, const CopyChunks& terms) {
  using enum Placement::Kind;
  std::vector<Tensor> wholes;
  for (const auto& held : terms)
    wholes.push_back(assemble(placement.kind == flat ? Shape{element_count(full)} : full, held));
  if (placement.kind == fused) return join_fused(terms.front(), placement);
  if (wholes.size() == 1 && placement.kind != partial) return wholes.front().reshaped(full);
  if (!is_float(wholes.front().dtype())) throw InputError("partial sums must be floating-point");
  return summed(wholes, wholes.front().dtype());
}

}  // namespace

std::vector<Tensor> Joined::held_tensors() const {
  std::vector<Tensor> tensors(chunks.size());
  std::ranges::transform(chunks, tensors.begin(), &Chunk::tensor);
  return tensors;
}

std::vector<int> Joined::cut_dimensions() const {
  std::vector<int> dims;
  for (const auto& each : layout.placements) {
    if (each.kind == Placement::Kind::shard || each.kind == Placement::Kind::fused)
      dims.push_back(each.dim);
  }
  return dims;
}

std::vector<Share> Joined::shares(int dim) const {
  std::vector<Share> found;
  for (const auto& held : chunks) {
    const bool listed = on_mesh() && std::ranges::count(found, held.along(dim), &Share::range) > 0;
    if (!listed) found.push_back({held.rank, held.along(dim)});
  }
  return found;
}

Joined join(const std::string& name, const Shape& full, std::vector<Chunk> chunks,
            const std::optional<Layout>& layout) {
  try {
    require_one_dtype(chunks);
    const Layout resolved = resolve_layout(full, chunks, layout);
    Joined joined{resolved, resolved.overall(), std::move(chunks)};
    for (const auto& terms : place_chunks(full, resolved, joined.chunks)) {
      const Tensor whole = whole_tensor(full, joined.placement, terms);
      // Only the first is tested: where many replicas disagree, every pair would be quadratic.
      if (joined.copies.empty() || !bitwise_equal(joined.tensor(), whole))
        joined.copies.push_back({terms.front().front().rank, whole});
    }
    return joined;
  } catch (const InputError& error) {
    throw InputError("cannot join '{}': {}", name, error.what());
  }
}

Joined join(const std::string& name, const Shape& full, const std::vector<TensorMap>& ranks,
            const Layouts& layouts) {
  return join(name, full, chunks_of(ranks, name), layout_for(layouts, name));
}

}  // namespace shardiff
