#include "shardiff/collective/group.hpp"

namespace shardiff {

std::unique_ptr<Group> make_group(Collective collective, Index ranks,
                                  const BackendSettings& settings) {
  switch (collective) {
    case Collective::mpi:
      return make_mpi_group(ranks, settings);
    case Collective::nccl:
      return make_nccl_group(settings);
    default:
      return make_local_group(ranks);
  }
}

Tensor padded(const Tensor& tensor, int dim, Index extent) {
  if (tensor.extent(dim) == extent) return tensor;
  Shape padding = tensor.shape();
  padding[dim] = extent - tensor.extent(dim);
  return concatenate({tensor, filled(tensor.dtype(), padding, 0)}, dim);
}

PerRank gather_along(Group& group, const PerRank& shards, int dim, Index extent) {
  PerRank even;
  for (const auto& shard : shards)
    even.push_back(padded(shard, dim, ceil_div(extent, group.size())));
  const Tensor all = group.all_gather(even, group.everyone()).front();
  std::vector<Tensor> parts;
  for (const Range block : chunks(all.size(), group.size()))
    parts.push_back(slice(all, 0, block).reshaped(even.front().shape()));
  return PerRank(shards.size(), slice(concatenate(parts, dim), dim, {0, extent}).in_memory());
}

PerRank scatter_rows_of_sum(Group& group, const PerRank& parts, ReduceOrder order) {
  const Index rows = parts.front().rows();
  const Index each = ceil_div(rows, group.size());
  PerRank even;
  for (const auto& part : parts) even.push_back(padded(part, 0, each * group.size()));
  PerRank blocks = group.reduce_scatter(even, {group.everyone(), order});
  for (Index rank = group.hosted().begin; auto& block : blocks) {
    block = slice(block.reshaped({each, parts.front().cols()}), 0,
                  {0, chunk(rows, group.size(), rank++).size});
  }
  return blocks;
}

}  // namespace shardiff
