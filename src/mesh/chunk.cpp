#include "shardiff/mesh/chunk.hpp"

#include <algorithm>
#include <map>

#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

Tensor without_padding(const Chunk& held) {
  Tensor tensor = held.tensor;
  for (int dim = 0; dim < tensor.dimensions(); ++dim) {
    if (held.sizes[dim] < tensor.extent(dim)) tensor = slice(tensor, dim, {0, held.sizes[dim]});
  }
  return tensor;
}

// The chunks lie at one place in every dimension before `dim`.
Tensor assemble_from(int dim, const Shape& full, const std::vector<const Chunk*>& held) {
  if (dim == std::ssize(full)) {
    if (held.size() == 1) return without_padding(*held.front());
    throw InputError("ranks {} and {} hold the same part of it", held[0]->rank, held[1]->rank);
  }
  std::map<std::pair<Index, Index>, std::vector<const Chunk*>> slabs;
  for (const Chunk* each : held) slabs[{each->offsets[dim], each->sizes[dim]}].push_back(each);
  std::vector<Tensor> parts;
  Index end = 0;
  for (const auto& [place, slab] : slabs) {
    if (place.first != end) {
      throw InputError("its shards {} at {} along dimension {}",
                       place.first < end ? "overlap" : "leave a gap", std::min(place.first, end),
                       dim);
    }
    parts.push_back(assemble_from(dim + 1, full, slab));
    end += place.second;
  }
  if (end != full[dim] && held.size() == 1 && held.front()->rank == 0) {
    throw InputError(
        "its size along dimension {} is {}, and the full size is {}. With one rank, the two must "
        "be equal",
        dim, end, full[dim]);
  }
  if (end != full[dim]) {
    throw InputError(
        "its shards add up to {} along dimension {}, and the full size is {}. Is a rank {}, or do "
        "the two sides have other sizes?",
        end, dim, full[dim], end > full[dim] ? "repeated" : "missing");
  }
  return parts.size() == 1 ? parts.front() : concatenate(parts, dim);
}

}  // namespace

std::vector<Chunk> chunks_of(const std::vector<TensorMap>& ranks, const std::string& name) {
  std::vector<Chunk> held;
  for (Index rank = 0; rank < std::ssize(ranks); ++rank) {
    if (const auto found = ranks[rank].find(name); found != ranks[rank].end())
      held.push_back({rank, found->second});
  }
  return held;
}

Tensor assemble(const Shape& full, const std::vector<Chunk>& chunks) {
  if (element_count(full) == 0) return filled(chunks.front().tensor.dtype(), full, 0);
  std::vector<const Chunk*> occupied;
  for (const auto& held : chunks) {
    if (element_count(held.sizes) > 0) occupied.push_back(&held);
  }
  return assemble_from(0, full, occupied);
}

}  // namespace shardiff
