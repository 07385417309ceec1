#pragma once

#include "shardiff/judge/suspect.hpp"

namespace shardiff {

std::optional<Diagnosis> miscounted_gradients(const Suspect& suspect);

}  // namespace shardiff
