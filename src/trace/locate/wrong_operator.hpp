#pragma once

#include "../align/operators.hpp"
#include "../culprit.hpp"

// Goes back from a wrong tensor through the candidate's operators, on all of its ranks, to the
// first one that has equal inputs and another result than the reference's.
namespace shardiff {

struct OperatorQuestion {
  std::vector<Index> wrong;  // the nodes that hold the wrong tensor
  // Of the candidate's values, those that have every row that counts, and those that even have all
  // of them, with one factor. A wrong copy of a row may still lie beside the right one.
  std::set<Index> right;
  std::set<Index> complete;
  // Whether a module's shards of its parameters lie in another order than that of the ranks.
  std::function<bool(const std::string&)> has_interleaved_shards;
  bool counts_scalars = false;  // as in clipping, where one number is all that is wrong
  double factor = 1;            // if that is all that is wrong with the tensor
};

// Nothing if no operator made the tensor.
[[nodiscard]] std::optional<WrongOperator> find_wrong_operator(const StepGraph& reference,
                                                               const StepGraph& candidate,
                                                               const OperatorMatcher& matcher,
                                                               const OperatorQuestion& question);

}  // namespace shardiff
