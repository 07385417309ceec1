#pragma once

#include "shardiff/io/tensor_file.hpp"

// How ZeRO lays a group of parameters out in its ranks' flat tensors. Each function takes those
// tensors in rank order, and throws InputError if they do not fit the parameters.
namespace shardiff {

struct ZeroParameter {
  std::string name;
  Shape shape;
  Index padding = 0;  // elements that follow it
};
using ZeroGroup = std::vector<ZeroParameter>;

[[nodiscard]] Tensor end_to_end(const std::vector<Tensor>& parts);

// Stages 1 and 2 lay the parameters end to end, and give each rank a run of that.
[[nodiscard]] TensorMap cut_runs(const ZeroGroup& group, const std::vector<Tensor>& partitions);

// Under those stages, Muon keeps on each rank the whole momentum of every parameter of which the
// rank has a part. `weights` are the ranks' runs. Nothing if the state is not of that form.
struct WholeParameters {
  TensorMap tensors;
  Strings unequal;  // those whose copies on two ranks have other bits
};
[[nodiscard]] std::optional<WholeParameters> cut_whole_parameters(
    const ZeroGroup& group, const std::vector<Tensor>& weights, const std::vector<Tensor>& state);

// Stage 3 gives each rank an equal run of every parameter, with padding after the last. Each rank's
// runs lie in several tensors, and this takes those from `first` on, which it moves past them.
[[nodiscard]] TensorMap cut_equal_shares(const ZeroGroup& group, const std::vector<Tensor>& flats,
                                         Index& first);

// A rank numbers its experts from 0. These are their names among those of all ranks.
[[nodiscard]] ZeroGroup with_global_experts(ZeroGroup group, Index expert_rank,
                                            const std::vector<ZeroGroup>& all_groups);

}  // namespace shardiff
