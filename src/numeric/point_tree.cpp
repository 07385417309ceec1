#include "shardiff/numeric/point_tree.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

namespace shardiff {
namespace {

constexpr Index kLeafItems = 16;
constexpr Index kNoItem = std::numeric_limits<Index>::max();

PointTree::Point finite_point(PointTree::Point point) {
  for (double& coordinate : point) coordinate = std::isfinite(coordinate) ? coordinate : 0;
  return point;
}

}  // namespace

PointTree::PointTree(std::vector<Point> points)
    : points_(std::move(points)),
      items_(points_.size()),
      nodes_(2 * std::bit_ceil((points_.size() / kLeafItems) + 1)),
      leaves_(points_.size()),
      is_taken_(points_.size()) {
  std::ranges::transform(points_, points_.begin(), finite_point);
  std::iota(items_.begin(), items_.end(), 0);
  build(0, 0, std::ssize(items_));
}

void PointTree::build(std::size_t number, Index begin, Index end) {
  Node& node = nodes_[number];
  node.begin = begin;
  node.end = end;
  node.least.fill(HUGE_VAL);
  node.greatest.fill(-HUGE_VAL);
  const auto items = std::span(items_).subspan(begin, end - begin);
  for (const Index item : items) {
    leaves_[item] = number;
    for (std::size_t i = 0; i < node.least.size(); ++i) {
      node.least[i] = std::min(node.least[i], points_[item][i]);
      node.greatest[i] = std::max(node.greatest[i], points_[item][i]);
    }
  }
  if (end - begin > kLeafItems) {
    Point widths;
    std::ranges::transform(node.greatest, node.least, widths.begin(), std::minus{});
    const auto widest = std::ranges::max_element(widths) - widths.begin();
    const Index half = (end - begin) / 2;
    std::ranges::nth_element(items, items.begin() + half, {},
                             [&](Index item) { return std::pair(points_[item][widest], item); });
    build((2 * number) + 1, begin, begin + half);
    build((2 * number) + 2, begin + half, end);
  }
  update_lowest(number);
}

void PointTree::update_lowest(std::size_t number) {
  Node& node = nodes_[number];
  if (node.end - node.begin > kLeafItems) {
    node.lowest = std::min(nodes_[(2 * number) + 1].lowest, nodes_[(2 * number) + 2].lowest);
    return;
  }
  node.lowest = kNoItem;
  for (Index at = node.begin; at < node.end; ++at) {
    if (has(items_[at])) node.lowest = std::min(node.lowest, items_[at]);
  }
}

void PointTree::take(Index item) {
  is_taken_[item] = true;
  for (std::size_t number = leaves_[item] + 1; number > 0; number /= 2) update_lowest(number - 1);
}

void PointTree::walk(std::size_t number, const auto& bound, const double& limit,
                     const auto& visit) const {
  const Node& node = nodes_[number];
  if (node.end - node.begin <= kLeafItems) {
    for (Index at = node.begin; at < node.end && limit >= 0; ++at) visit(items_[at]);
    return;
  }
  std::array<std::pair<double, std::size_t>, 2> children;
  for (const std::size_t side : {0U, 1U})
    children[side] = {bound(nodes_[(2 * number) + 1 + side]), (2 * number) + 1 + side};
  if (children[1].first < children[0].first) std::swap(children[0], children[1]);
  for (const auto& [least, child] : children) {
    if (least <= limit) walk(child, bound, limit, visit);
  }
}

void PointTree::search(const Point& centre, double radius,
                       const std::function<double(Index)>& offer) const {
  const Point from = finite_point(centre);
  const auto distance_to = [&](const Node& node) {
    double squares = 0;
    for (std::size_t i = 0; i < from.size(); ++i) {
      const double gap = std::max({node.least[i] - from[i], from[i] - node.greatest[i], 0.0});
      squares += gap * gap;
    }
    return std::sqrt(squares);
  };
  walk(0, distance_to, radius, [&](Index item) { radius = offer(item); });
}

std::optional<Index> PointTree::first(const Point& centre, const Point& reach,
                                      const std::function<bool(Index)>& fits) const {
  const Point from = finite_point(centre);
  const auto reaches = [&](const Point& least, const Point& greatest) {
    for (std::size_t i = 0; i < from.size(); ++i) {
      if (!(least[i] - from[i] <= reach[i] && from[i] - greatest[i] <= reach[i])) return false;
    }
    return true;
  };
  const auto lowest_in = [&](const Node& node) {
    return reaches(node.least, node.greatest) ? static_cast<double>(node.lowest) : HUGE_VAL;
  };
  std::optional<Index> found;
  auto limit = static_cast<double>(items_.size());
  walk(0, lowest_in, limit, [&](Index item) {
    if (static_cast<double>(item) > limit || !has(item) || !reaches(points_[item], points_[item]) ||
        !fits(item))
      return;
    found = item;
    limit = static_cast<double>(item - 1);
  });
  return found;
}

}  // namespace shardiff
