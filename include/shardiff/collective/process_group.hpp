#pragma once

#include <optional>
#include <string>

#include "shardiff/collective/group.hpp"

namespace shardiff {

// A group with one rank in each process. A transport supplies the calls on raw memory.
class ProcessGroup : public Group {
 public:
  ProcessGroup(Index rank, Index ranks, double timeout)
      : rank_(rank), ranks_(ranks), timeout_(timeout) {}
  [[nodiscard]] Index size() const final { return ranks_; }
  [[nodiscard]] Range hosted() const final { return {rank_, 1}; }

  PerRank all_reduce(const PerRank& parts, const Reduction& reduction) final;
  PerRank reduce_scatter(const PerRank& parts, const Reduction& reduction) final;
  PerRank all_gather(const PerRank& parts, const MeshAxis& axis) final;
  std::vector<TensorMap> collect(std::vector<TensorMap> hosted_tensors) final;

 protected:
  enum class Exchange : std::uint8_t { all_reduce, reduce_scatter, all_gather };
  [[nodiscard]] Index own_rank() const { return rank_; }
  [[nodiscard]] double timeout() const { return timeout_; }

 private:
  // `in` lies in memory, and `out` has room for `out_count` elements of its dtype.
  virtual void exchange(Exchange kind, const MeshAxis& axis, const Tensor& in, std::byte* out,
                        Index out_count) = 0;
  virtual void send_to_first(const std::byte* bytes, Index size) = 0;
  virtual void receive_from(Index rank, std::byte* bytes, Index size) = 0;
  Tensor exchanged(Exchange kind, const MeshAxis& axis, const Tensor& in, Shape out_shape);

  Index rank_;
  Index ranks_;
  double timeout_;
};

// Gives every process of an mpirun or srun launch the first one's bytes.
void mpi_broadcast(std::byte* bytes, Index size, double timeout);

// The MPI library's version, or nothing in a build without one.
[[nodiscard]] std::optional<std::string> mpi_version();

}  // namespace shardiff
