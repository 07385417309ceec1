#include "shardiff/backend/kernels.hpp"

namespace shardiff {
namespace {

struct HostTeam {
  template <class Work>
  void each(Index count, Work work) const {
#pragma GCC ivdep
    for (Index i = 0; i < count; ++i) work(i);
  }
};

// Takes the kernel by value, so that the compiler knows that no store changes its arguments.
template <class K>
SHARDIFF_VECTORISED void run_blocks(const K kernel) {
  typename K::Shared shared;
  for (Index block = 0; block < kernel.blocks(); ++block) kernel(HostTeam{}, block, shared);
}

}  // namespace

void run_on_host(const Kernel& kernel) {
  std::visit([](const auto& chosen) { run_blocks(chosen); }, kernel);
}

}  // namespace shardiff
