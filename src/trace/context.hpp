#pragma once

#include "align/batches.hpp"
#include "align/parameters.hpp"
#include "compare/status.hpp"
#include "culprit.hpp"

// What the stages that locate a fault and name its cause may look at.
namespace shardiff {

struct DiagnosisContext {
  const Matcher& matcher;
  const MatchStatuses& statuses;
  const std::array<ShardIndex, 2>& pieces;
  const std::vector<SharedParameter>& parameters;
  const Judgement& layers;
  const Ends& ends;  // of the step, and of the fault's kind
  Index step;

  [[nodiscard]] const SharedParameter& parameter(const std::string& name) const;
  // A gradient or an update on both sides. Before step 0 it is the start.
  [[nodiscard]] std::array<Whole, 2> wholes(const SharedParameter& parameter,
                                            ShardSummary::Kind kind, Index in_step,
                                            bool unclipped = true) const;
  [[nodiscard]] std::array<Whole, 2> gradients(const SharedParameter& parameter) const {
    return wholes(parameter, ShardSummary::Kind::gradient, step);
  }
};

// At most `most` of them, evenly spread, with the first and the last.
[[nodiscard]] std::vector<Index> spread_over(const std::vector<Index>& numbers, std::size_t most);

}  // namespace shardiff
