#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardiff/judge/evidence.hpp"
#include "shardiff/judge/score.hpp"
#include "shardiff/mesh/join.hpp"

namespace shardiff {

// How the work behind one result is divided among ranks.
struct Split {
  std::string axis{};  // empty if it is not divided
  int token_dim = 0;
  std::vector<Share> shares;
  bool summed = false;  // each rank computes a partial sum of every element
};

// One side of one layer, with its tensors joined. Names are those of the roles.
class Side {
 public:
  // Operands that the ranks lack are taken from `full`.
  Side(const Layer& its_layer, const std::vector<Role>& all_roles, const TensorMap& full,
       const std::vector<TensorMap>& ranks, const Layouts& layouts, const SideHints& known,
       const Problem* equal_problem = nullptr);

  const Layer& layer;
  const std::vector<Role>& roles;
  const SideHints& hints;
  Index rank_count;
  std::map<std::string, Joined> tensors;
  bool shares_problem = false;  // its operands are those of the other side, bit for bit

  [[nodiscard]] const Problem& problem() const { return *problem_; }
  [[nodiscard]] const Role& role(const std::string& name) const;
  // Null if the result has no operand that is added to every row.
  [[nodiscard]] const Role* addend_of(const Role& result) const;
  [[nodiscard]] Split split_of(const Role& result) const;
  // Slices and micro-batches that the settings say are added in the result's type. Often 0.
  [[nodiscard]] Index known_slices(const Role& result) const;
  // The strictest arithmetic that the dtypes allow, and the assumptions that go with it.
  [[nodiscard]] Arithmetic arithmetic(const Role& result) const;
  [[nodiscard]] Assumptions assumptions(const Role& result) const;
  // The result's shards, in the shape of its reference. None if every rank holds all of it, or if
  // a shard is no slice of that shape.
  [[nodiscard]] Shards shards_of(const Role& result, const Shape& shape) const;
  // The dtype in which the layer mostly computes: the narrowest that it holds, apart from fp8.
  [[nodiscard]] DType compute_dtype() const { return compute_; }

  // The dimension of a tensor that a split cuts, if it has one.
  [[nodiscard]] std::optional<int> dimension_of(const Role& of, const Split& split) const;
  // The problem as seen by ranks that hold `range` of the split axis.
  [[nodiscard]] Problem local_problem(const Problem& whole, const Split& split, Range range,
                                      std::optional<Index> rank) const;

 private:
  std::shared_ptr<const Problem> problem_;
  std::map<std::string, bool> borrowed_;
  std::map<std::string, const Role*> roles_by_name_;
  std::vector<const Role*> results_with_axes_;
  DType compute_;
};

}  // namespace shardiff
