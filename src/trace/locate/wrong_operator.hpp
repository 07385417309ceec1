#pragma once

#include "../align/operators.hpp"
#include "../culprit.hpp"

// Goes back from a wrong tensor through the candidate's operators, on all of its ranks, to the
// first one that has equal inputs and another result than the reference's.
namespace shardiff {

struct OperatorQuestion {
  std::vector<Index> wrong;  // the nodes that hold the wrong tensor
  // Whether the rows of one of the candidate's values were found to be right.
  std::function<bool(Index)> is_right;
  // Whether a module's shards of its parameters lie in another order than that of the ranks.
  std::function<bool(const std::string&)> has_interleaved_shards;
};

// Nothing if no operator made the tensor.
[[nodiscard]] std::optional<WrongOperator> find_wrong_operator(const StepGraph& reference,
                                                               const StepGraph& candidate,
                                                               const OperatorMatcher& matcher,
                                                               const OperatorQuestion& question);

}  // namespace shardiff
