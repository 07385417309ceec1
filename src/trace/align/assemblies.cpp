#include "assemblies.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardiff {
namespace {

enum class Way : std::uint8_t { alone, joined, summed, interleaved, summed_over_calls, none };

// Shards that were padded to one size are wider than the whole, by less than a shard.
bool widths_add_up(const StepGraph& graph, const std::vector<Index>& values, Index width) {
  Index total = 0;
  Index widest = 0;
  for (const Index value : values) {
    total += graph.values[value].width();
    widest = std::max(widest, graph.values[value].width());
  }
  return widest < width && total >= width && total - width < widest;
}

// Equal activations that add up to the whole are copies of a mean, and no partial sums.
bool are_copies(const StepGraph& graph, const std::vector<Index>& values) {
  const StepValue& first = graph.values[values.front()];
  return !first.is_backward() && std::ranges::all_of(values, [&](Index other) {
    return std::ranges::equal(first.rows, graph.values[other].rows, {}, &RowSums::scattered,
                              &RowSums::scattered);
  });
}

}  // namespace

RowKey key_of(const RowSums& row, ColumnOrder order, Index width) {
  RowKey key{};
  if (order == ColumnOrder::any_order) {
    key[0] = std::accumulate(row.by_column.begin(), row.by_column.end(), 0.0);
    key[1] = row.totals.magnitudes / std::sqrt(static_cast<double>(width));
    key[2] = std::sqrt(row.totals.squares);
    return key;
  }
  std::ranges::copy(row.by_column, key.begin());
  if (order == ColumnOrder::same_columns) key.back() = row.scattered;
  return key;
}

double size_of(const RowSums& row) {
  const RowKey key = key_of(row, ColumnOrder::same_columns, 1);
  return std::sqrt(
      std::max(std::inner_product(key.begin(), key.end(), key.begin(), 0.0), row.totals.squares));
}

RankGroups plausible_groups(const StepGraph& graph) {
  const Index world = graph.rank_count();
  std::set<std::vector<Index>> groups;
  for (const auto& global : graph.groups) {
    std::vector<Index> ranks;
    for (const Index rank : global) {
      const auto found = std::ranges::find(graph.global_ranks, rank);
      if (found != graph.global_ranks.end()) ranks.push_back(found - graph.global_ranks.begin());
    }
    if (ranks.size() > 1) groups.insert(ranks);
  }
  for (Index size = 2; size <= world; ++size) {
    for (Index stride = 1; size * stride <= world; ++stride) {
      for (Index first = 0; world % (size * stride) == 0 && first < world; ++first) {
        if (first / stride % size != 0) continue;
        std::vector<Index> ranks(size);
        for (Index i = 0; i < size; ++i) ranks[i] = first + (i * stride);
        groups.insert(ranks);
      }
    }
  }
  return {groups.begin(), groups.end()};
}

const Assembly::Block& Assembly::block_of(Index row) const {
  return *(std::ranges::upper_bound(blocks, row, {}, &Block::first_row) - 1);
}

bool Assembly::is_usable(double limit) const {
  return order != ColumnOrder::any_order || limit <= kLargestTwinNoise;
}

Assemblies::Assemblies(const StepGraph& graph, const RankGroups& groups, std::vector<Index> values,
                       Index width)
    : graph_(graph), groups_(groups), values_(std::move(values)), width_(width) {}

const Assembly* Assemblies::at(std::size_t number) {
  while (number >= made_.size() && static_cast<Way>(tried_) != Way::none) add_next();
  return number < made_.size() ? &made_[number] : nullptr;
}

void Assemblies::add_block(const std::vector<Index>& values, Assembly& assembly) const {
  const auto first = assembly.rows.size();
  assembly.blocks.push_back({values, static_cast<Index>(first)});
  assembly.rows.resize(first + graph_.values[values.front()].rows.size());
  std::size_t offset = 0;
  for (const Index number : values) {
    const StepValue& value = graph_.values[number];
    for (std::size_t row = 0; row < value.rows.size(); ++row) {
      RowSums& sum = assembly.rows[first + row];
      for (std::size_t i = 0; i < kColumnClasses; ++i) {
        sum.by_column[(i + offset) % kColumnClasses] += value.rows[row].by_column[i];
        sum.errors[(i + offset) % kColumnClasses] += value.rows[row].errors[i];
      }
      sum.scattered += value.rows[row].scattered;
      sum.totals.add(value.rows[row].totals);
    }
    if (!assembly.is_sum) offset += value.columns.size();
  }
}

void Assemblies::add_next() {
  const auto way = static_cast<Way>(tried_++);
  const bool joins = way == Way::joined || way == Way::interleaved;
  Assembly assembly{.is_sum = way == Way::summed || way == Way::summed_over_calls};
  if (joins)
    assembly.order = way == Way::joined ? ColumnOrder::joined_in_order : ColumnOrder::any_order;

  // Values belong together if they are the same call's, counted on each rank, in the same slot.
  std::map<std::pair<Index, std::string>, Index> calls;
  std::map<std::tuple<Index, std::string, std::size_t>, std::map<Index, Index>> by_rank;
  std::map<std::pair<std::string, Shape>, std::vector<Index>> by_shape;
  for (const Index number : values_) {
    const StepValue& value = graph_.values[number];
    const Index call = calls[{value.rank, value.slot}]++;
    if (joins ? value.width() >= width_ : value.width() != width_) continue;
    if (way == Way::alone) add_block({number}, assembly);
    by_rank[{call, value.slot, value.rows.size()}][value.rank] = number;
    by_shape[{value.slot, value.shape}].push_back(number);
  }
  std::set<std::vector<Index>> sets;
  for (const auto& [call, held] : by_rank) {
    for (const auto& group : groups_) {
      if (way == Way::alone || way == Way::summed_over_calls) break;
      std::vector<Index> members;
      for (const Index rank : group) {
        if (const auto found = held.find(rank); found != held.end())
          members.push_back(found->second);
      }
      if (members.size() > 1 &&
          (joins ? widths_add_up(graph_, members, width_) : !are_copies(graph_, members)))
        sets.insert(members);
    }
  }
  for (const auto& [shape, members] : by_shape) {
    if (way == Way::summed_over_calls && members.size() > 1 && !are_copies(graph_, members))
      sets.insert(members);
  }
  for (const auto& members : sets) add_block(members, assembly);
  if (assembly.rows.empty()) return;
  std::vector<RowKey> keys;
  keys.reserve(assembly.rows.size());
  for (const auto& row : assembly.rows) keys.push_back(key_of(row, assembly.order, width_));
  assembly.index = RowIndex(std::move(keys));
  made_.push_back(std::move(assembly));
}

}  // namespace shardiff
