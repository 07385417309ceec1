// Takes the place of nccl_group.cpp in a build without CUDA or NCCL's header.
#include "shardiff/collective/group.hpp"
#include "shardiff/numeric/error.hpp"

namespace shardiff {

std::unique_ptr<Group> make_nccl_group(const BackendSettings& /*settings*/) {
  throw BackendError(
      "this shardiff was built without NCCL: install nvcc and NCCL's header, and build it again");
}

}  // namespace shardiff
