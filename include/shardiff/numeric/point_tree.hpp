#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "shardiff/numeric/dtype.hpp"

namespace shardiff {

// A k-d tree. Sorting by one coordinate is not enough where tokens repeat, or where noise is large:
// a fixed share of all points then lies within reach along it, and searching becomes quadratic.
class PointTree {
 public:
  using Point = std::array<double, 12>;

  // Item i is points[i]. A coordinate that is not finite counts as 0.
  explicit PointTree(std::vector<Point> points);

  // Offers the items within `radius`, roughly the nearest first. `offer` returns the radius from
  // then on, or a negative number to stop.
  void search(const Point& centre, double radius, const std::function<double(Index)>& offer) const;

  // The lowest item that fits, of those not taken that are within `reach` in every coordinate.
  [[nodiscard]] std::optional<Index> first(const Point& centre, const Point& reach,
                                           const std::function<bool(Index)>& fits) const;
  void take(Index item);
  [[nodiscard]] bool has(Index item) const { return !is_taken_[item]; }

 private:
  // The children of node n are 2n + 1 and 2n + 2, and each has half of its run of items_.
  struct Node {
    Point least{};
    Point greatest{};
    Index begin = 0;
    Index end = 0;
    Index lowest = 0;  // item that is not taken
  };

  void build(std::size_t number, Index begin, Index end);
  void update_lowest(std::size_t number);
  // Goes into the nodes whose `bound` is within `limit`, which `visit` may lower.
  void walk(std::size_t number, const auto& bound, const double& limit, const auto& visit) const;

  std::vector<Point> points_;
  std::vector<Index> items_;
  std::vector<Node> nodes_;
  std::vector<std::size_t> leaves_;  // of each item
  std::vector<bool> is_taken_;
};

}  // namespace shardiff
