#pragma once

#include <optional>

#include "shardiff/numeric/point_tree.hpp"

// Finds a row among others by its sums.
namespace shardiff {

using RowKey = PointTree::Point;

struct RowHit {
  Index row = 0;
  double distance = 0;  // in the units of the row that was looked for
  double factor = 1;    // the row that was found over the one that was looked for
};

class RowIndex {
 public:
  RowIndex() = default;
  explicit RowIndex(std::vector<RowKey> keys);

  // The nearest row within `tolerance` that is `factor` times the key, or with none any multiple.
  // Where hundreds are within it, the search stops early, and may miss the very nearest.
  [[nodiscard]] std::optional<RowHit> find(const RowKey& key, double tolerance,
                                           std::optional<double> factor) const;
  // Whether there is such a row. Among parallel rows, this is far faster than finding the nearest.
  [[nodiscard]] bool contains(const RowKey& key, double tolerance,
                              std::optional<double> factor) const;
  // The factor of every row that is a multiple of the key, within `tolerance`. Largest first.
  [[nodiscard]] std::vector<double> multiples_of(const RowKey& key, double tolerance) const;

 private:
  using Order = std::vector<std::pair<double, Index>>;
  // Stops at a row that is within `near_enough`.
  [[nodiscard]] std::optional<RowHit> search(const RowKey& key, double tolerance,
                                             std::optional<double> factor,
                                             double near_enough) const;
  [[nodiscard]] std::optional<RowHit> search_tree(const RowKey& key, double tolerance,
                                                  std::optional<double> factor, double near_enough,
                                                  std::optional<RowHit> best) const;
  [[nodiscard]] RowHit fit(const RowKey& key, Index row, std::optional<double> factor) const;
  [[nodiscard]] const Order& by_direction() const;

  std::vector<RowKey> keys_;
  Order by_value_;
  // These are made at their first use.
  mutable Order by_direction_;
  mutable std::optional<PointTree> value_tree_;
  mutable std::optional<PointTree> direction_tree_;
};

}  // namespace shardiff
