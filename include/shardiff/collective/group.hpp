#pragma once

#include <memory>
#include <vector>

#include "shardiff/backend/backend.hpp"

namespace shardiff {

enum class ReduceOrder : std::uint8_t { ring, tree, sequential, pairwise };
template <>
inline Strings spellings<ReduceOrder>() {
  return {"ring", "tree", "sequential", "pairwise"};
}

enum class Collective : std::uint8_t { in_process, mpi, nccl };
template <>
inline Strings spellings<Collective>() {
  return {"in-process", "mpi", "nccl"};
}

// One tensor for each rank that this process hosts.
using PerRank = std::vector<Tensor>;

struct Reduction {
  MeshAxis axis;
  ReduceOrder order = ReduceOrder::ring;  // MPI and NCCL choose their own
};

// Within a group every tensor has the same shape. Sums are rounded to its dtype at each hop.
class Group {
 public:
  virtual ~Group() = default;
  [[nodiscard]] virtual Index size() const = 0;
  // All ranks in process; one under MPI or NCCL.
  [[nodiscard]] virtual Range hosted() const = 0;
  [[nodiscard]] virtual Environment environment() const { return {}; }

  [[nodiscard]] virtual PerRank all_reduce(const PerRank& parts, const Reduction& reduction) = 0;
  // Each member gets its block of the sum, flat. The group's size divides the element count.
  [[nodiscard]] virtual PerRank reduce_scatter(const PerRank& parts,
                                               const Reduction& reduction) = 0;
  // Each member gets all the group's tensors, flat and in order.
  [[nodiscard]] virtual PerRank all_gather(const PerRank& parts, const MeshAxis& axis) = 0;
  // Every rank's tensors, on the process that hosts rank 0. The others get nothing.
  [[nodiscard]] virtual std::vector<TensorMap> collect(std::vector<TensorMap> hosted_tensors) = 0;

  [[nodiscard]] MeshAxis everyone() const { return {size()}; }
  [[nodiscard]] bool is_first() const { return hosted().begin == 0; }
};

[[nodiscard]] std::unique_ptr<Group> make_local_group(Index ranks);
[[nodiscard]] std::unique_ptr<Group> make_mpi_group(Index ranks, const BackendSettings& settings);
[[nodiscard]] std::unique_ptr<Group> make_nccl_group(const BackendSettings& settings);
[[nodiscard]] std::unique_ptr<Group> make_group(Collective collective, Index ranks,
                                                const BackendSettings& settings);

// Uneven shards, as torch.chunk cuts them, are padded with zeros for the collective.
[[nodiscard]] Tensor padded(const Tensor& tensor, int dim, Index extent);
[[nodiscard]] PerRank gather_along(Group& group, const PerRank& shards, int dim, Index extent);
[[nodiscard]] PerRank scatter_rows_of_sum(Group& group, const PerRank& parts, ReduceOrder order);

// ((x0 + x1) + (x2 + x3)) + ..., rounded at each step.
[[nodiscard]] Tensor pairwise_sum(const std::vector<Tensor>& terms);

}  // namespace shardiff
