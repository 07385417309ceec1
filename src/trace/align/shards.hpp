#pragma once

#include <map>

#include "shardiff/capture/graph.hpp"

// Adding the ranks' pieces of a parameter up to the whole. Their sums need no layout for that,
// only to know which pieces are copies of each other.
namespace shardiff {

using ShardList = std::vector<const ShardSummary*>;

struct WeightedShard {
  const ShardSummary* piece;
  EndSums sums;   // as the optimizer gets it: partial sums added up, and a loss scale taken out
  double weight;  // one over the number of its copies
  Index replica_class;  // the same for copies, and for shards with equal first values
};

struct Whole {
  EndSums sums;
  double count = 0;
  std::vector<WeightedShard> held;

  // The scale against which differences are measured: the sums' rounding errors grow with it.
  [[nodiscard]] double size() const;
  [[nodiscard]] const ShardSummary& first() const { return *held.front().piece; }
  [[nodiscard]] bool is_absent() const;
};

[[nodiscard]] double distance(std::span<const double> a, std::span<const double> b,
                              double factor_on_a = 1);
// The factor on `a` that comes nearest to `b`.
[[nodiscard]] double best_factor(std::span<const double> a, std::span<const double> b);

// Whether two have the same first values, in any order.
[[nodiscard]] bool same_start(const EndSums& a, const EndSums& b);
[[nodiscard]] bool is_constant(const EndSums& sums);

// Shards with the same first values are copies.
[[nodiscard]] Whole distinct_starts(const ShardList& starts);
// Each piece has that many copies, itself included. Shards of a constant look like copies.
[[nodiscard]] Whole with_copies(Whole start, Index copies);

[[nodiscard]] EndSums times(EndSums sums, double factor);
[[nodiscard]] Whole times(Whole whole, double factor);

// Gradients or updates of the pieces of `start`. `unclipped` takes clipping's factor out again.
[[nodiscard]] Whole add_up(const StepGraph& graph, const Whole& start, const ShardList& pieces,
                           bool unclipped = false);

// The pieces in classes of equal ones, for each replica_class.
[[nodiscard]] std::vector<std::vector<const WeightedShard*>> equal_classes(const Whole& whole,
                                                                           double tolerance);

// The pieces of each parameter and buffer, by any of its names.
class ShardIndex {
 public:
  explicit ShardIndex(const StepGraph& graph);
  [[nodiscard]] const std::map<std::string, ShardList>& starts() const { return starts_; }
  // Of gradients, only those that an optimizer was given, if there are any.
  [[nodiscard]] ShardList later(const Whole& start, ShardSummary::Kind kind, Index step) const;
  [[nodiscard]] bool has(ShardSummary::Kind kind, Index step) const {
    return kinds_.contains({kind, step});
  }

 private:
  std::map<std::string, ShardList> starts_;
  std::map<std::tuple<Index, ShardSummary::Kind, Index>, ShardList> later_;
  std::set<std::pair<ShardSummary::Kind, Index>> kinds_;
};

}  // namespace shardiff
