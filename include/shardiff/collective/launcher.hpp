#pragma once

#include <optional>

#include "shardiff/collective/group.hpp"
#include "shardiff/numeric/text.hpp"

namespace shardiff {

// This process's place among those that shardiff, mpirun or srun started, if any did.
struct Launch {
  Index rank;
  Index ranks;
  Index local_rank;
};
[[nodiscard]] std::optional<Launch> current_launch();
// The same, for a case whose ranks are processes. Nothing for one that runs them all itself.
[[nodiscard]] std::optional<Launch> launch_of(Collective collective);

// Runs this command again as `ranks` processes, and returns rank 0's exit status. If one of
// them dies, it ends the rest and throws.
[[nodiscard]] int launch_ranks(const Strings& arguments, Index ranks, bool share_one_gpu);

// Gives every rank the first one's bytes, of which there may be up to 512.
void share_from_first(const Launch& launch, std::span<std::byte> bytes, double timeout);

}  // namespace shardiff
