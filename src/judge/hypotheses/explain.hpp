#pragma once

#include "shardiff/judge/hypotheses.hpp"

namespace shardiff {

// Tries the formula's hypotheses in order, known causes first. Nothing means that none fits. It may
// narrow the suspect's allowances on the way.
[[nodiscard]] std::optional<Diagnosis> explain(Suspect& suspect);

// Whether a pass should be searched for the formula's hidden causes, and that search.
[[nodiscard]] bool could_hide_cause(const Score& passed, const Standard& standard);
[[nodiscard]] std::optional<Diagnosis> hidden_cause(const Suspect& suspect);

}  // namespace shardiff
