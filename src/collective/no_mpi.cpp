// Takes the place of mpi_group.cpp in a build without MPI.
#include "shardiff/collective/process_group.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {

std::unique_ptr<Group> make_mpi_group(Index /*ranks*/, const BackendSettings& /*settings*/) {
  throw BackendError("this shardiff was built without MPI: build it with -Dmpi=enabled");
}

void mpi_broadcast(std::byte* /*bytes*/, Index /*size*/, double /*timeout*/) {
  throw BackendError(
      "NCCL under mpirun or srun needs a build with -Dmpi=enabled. On one node, start shardiff by "
      "itself");
}

std::optional<std::string> mpi_version() { return std::nullopt; }

}  // namespace shardiff
