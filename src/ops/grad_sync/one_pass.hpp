#pragma once

#include "shardiff/judge/suspect.hpp"

namespace shardiff {

// An unsharded gradient that comes from one backward pass over the whole batch. It is no sum of the
// ranks' gradients, but should be near one in which each has the same weight.
[[nodiscard]] std::optional<Diagnosis> from_one_pass(const Suspect& suspect);

}  // namespace shardiff
