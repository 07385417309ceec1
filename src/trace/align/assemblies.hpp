#pragma once

#include <deque>

#include "shardiff/capture/walks.hpp"
#include "shardiff/numeric/row_index.hpp"

// The ways in which the ranks' values of one module may make up the rows of the whole.
namespace shardiff {

// How much two rows' sums have in common.
enum class ColumnOrder : std::uint8_t {
  same_columns,
  joined_in_order,  // feature shards side by side: the scattered sum does not add up
  any_order,        // interleaved shards: only what ignores the columns' order does
};

static_assert(RowKey{}.size() == kColumnClasses + 1);
[[nodiscard]] RowKey key_of(const RowSums& row, ColumnOrder order, Index width);
[[nodiscard]] double size_of(const RowSums& row);

using RankGroups = std::vector<std::vector<Index>>;

// Sets of ranks that may share a tensor: those that communicated, and the axes of any mesh.
[[nodiscard]] RankGroups plausible_groups(const StepGraph& graph);

// The rows that one way of putting values together gives.
struct Assembly {
  struct Block {
    std::vector<Index> values;
    Index first_row;
  };
  ColumnOrder order = ColumnOrder::same_columns;
  bool is_sum = false;
  std::vector<Block> blocks{};
  std::vector<RowSums> rows{};
  RowIndex index{};

  [[nodiscard]] const Block& block_of(Index row) const;
  // Matching with no regard to the columns' order has only three sums, so it needs exact twins.
  [[nodiscard]] bool is_usable(double limit) const;
};

// Makes assemblies one at a time, the likeliest first, since most values need only the first.
class Assemblies {
 public:
  Assemblies(const StepGraph& graph, const RankGroups& groups, std::vector<Index> values,
             Index width);

  // Null after the last.
  [[nodiscard]] const Assembly* at(std::size_t number);
  [[nodiscard]] const std::vector<Index>& values() const { return values_; }

 private:
  void add_next();
  void add_block(const std::vector<Index>& values, Assembly& assembly) const;

  const StepGraph& graph_;
  const RankGroups& groups_;
  std::vector<Index> values_;
  Index width_;
  std::size_t tried_ = 0;
  std::deque<Assembly> made_;
};

}  // namespace shardiff
