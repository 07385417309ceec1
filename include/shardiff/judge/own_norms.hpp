#pragma once

#include "shardiff/judge/suspect.hpp"

// A clipped gradient is judged by the norm that its rank used, right or wrong, so that a fault in
// the norm is diagnosed once and not for each gradient.
namespace shardiff {

using NormsByRank = std::map<Index, double>;

// Empty unless the side saved the result that the suspect follows.
[[nodiscard]] NormsByRank saved_norms(const Suspect& suspect);

// The norms that would give each rank's piece of the suspect the factor that it has.
[[nodiscard]] NormsByRank implied_norms(const Suspect& suspect);

// A rank with no norm of its own takes the first one's.
[[nodiscard]] std::optional<Score> follows_norms(const Suspect& suspect, const NormsByRank& norms);

}  // namespace shardiff
