#pragma once

#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/ops/norm/formula.hpp"

// Those of a norm's own hypotheses that have files of their own.
namespace shardiff {

std::optional<Diagnosis> other_variance(const Suspect& suspect);
std::optional<Diagnosis> customary_epsilon(const Suspect& suspect);
std::optional<Diagnosis> fitted_epsilon(const Suspect& suspect);
std::optional<Diagnosis> row_factors(const Suspect& suspect);
std::optional<Diagnosis> follows_narrow_statistics(const Suspect& suspect);

}  // namespace shardiff
