#include "shardiff/numeric/row_index.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardiff {
namespace {

// Nearly every search ends within so many rows along the axis, and needs no tree.
constexpr Index kRowsAlongAxis = 32;
// Any row within the tolerance is a match, so the search for a nearer one is limited.
constexpr Index kRowsAfterMatch = 128;

double key_dot(const RowKey& a, const RowKey& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// Rows are sorted by their position along this unit vector. It has no small entry, so rows that
// differ in any one sum lie apart.
double along_axis(const RowKey& key) {
  constexpr RowKey kAxis{0.41,  -0.37, 0.33, 0.31,  -0.29, 0.27,
                         -0.26, 0.25,  0.24, -0.23, 0.21,  0.19};
  const double position = key_dot(key, kAxis);
  return std::isfinite(position) ? position : 0;
}

double direction_of(const RowKey& key) {
  const double direction = std::abs(along_axis(key)) / std::sqrt(key_dot(key, key));
  return std::isfinite(direction) ? direction : 0;
}

RowKey key_times(RowKey key, double factor) {
  for (double& sum : key) sum *= factor;
  return key;
}

RowKey unit_key(const RowKey& key) { return key_times(key, 1 / std::sqrt(key_dot(key, key))); }

}  // namespace

RowIndex::RowIndex(std::vector<RowKey> keys) : keys_(std::move(keys)) {
  for (Index row = 0; const auto& key : keys_) by_value_.emplace_back(along_axis(key), row++);
  std::ranges::sort(by_value_);
}

const RowIndex::Order& RowIndex::by_direction() const {
  if (by_direction_.empty()) {
    for (Index row = 0; const auto& each : keys_)
      by_direction_.emplace_back(direction_of(each), row++);
    std::ranges::sort(by_direction_);
  }
  return by_direction_;
}

RowHit RowIndex::fit(const RowKey& key, Index row, std::optional<double> factor) const {
  const RowKey& other = keys_[row];
  const double fitted = factor ? *factor : key_dot(key, other) / key_dot(key, key);
  double squares = 0;
  for (std::size_t i = 0; i < key.size(); ++i)
    squares += (other[i] - (fitted * key[i])) * (other[i] - (fitted * key[i]));
  return {row, std::sqrt(squares) / std::abs(fitted), fitted};
}

std::vector<double> RowIndex::multiples_of(const RowKey& key, double tolerance) const {
  const Order& order = by_direction();
  const double centre = direction_of(key);
  const double reach = 2 * tolerance / std::sqrt(key_dot(key, key));
  std::vector<double> factors;
  for (auto entry = std::ranges::lower_bound(order, centre - reach, {}, &Order::value_type::first);
       entry != order.end() && entry->first <= centre + reach; ++entry) {
    const RowHit hit = fit(key, entry->second, std::nullopt);
    if (hit.distance <= tolerance) factors.push_back(hit.factor);
  }
  std::ranges::sort(factors, std::greater{});
  return factors;
}

std::optional<RowHit> RowIndex::find(const RowKey& key, double tolerance,
                                     std::optional<double> factor) const {
  return search(key, tolerance, factor, 0);
}

bool RowIndex::contains(const RowKey& key, double tolerance, std::optional<double> factor) const {
  return search(key, tolerance, factor, tolerance).has_value();
}

std::optional<RowHit> RowIndex::search(const RowKey& key, double tolerance,
                                       std::optional<double> factor, double near_enough) const {
  const Order& order = factor ? by_value_ : by_direction();
  const double squares = key_dot(key, key);
  const double centre = factor ? *factor * along_axis(key) : direction_of(key);
  // A row at distance d lies within d times this of the centre.
  const double reach = factor ? std::abs(*factor) : 2 / std::sqrt(squares);
  std::optional<RowHit> best;
  const auto is_near = [&](const auto& entry) {
    const double gap = std::abs(entry.first - centre);
    return best ? gap < best->distance * reach : gap <= tolerance * reach;
  };
  const auto consider = [&](Index row) {
    const RowHit hit = fit(key, row, factor);
    if (best ? hit.distance < best->distance : hit.distance <= tolerance) best = hit;
  };
  auto above = std::ranges::lower_bound(order, centre, {}, &Order::value_type::first);
  auto below = std::reverse_iterator(above);
  Index rows = 0;
  for (bool searching = true; searching && !(best && best->distance <= near_enough); rows += 2) {
    if (rows >= kRowsAlongAxis) return search_tree(key, tolerance, factor, near_enough, best);
    searching = above != order.end() && is_near(*above);
    if (searching) consider((above++)->second);
    if (below != order.rend() && is_near(*below)) {
      consider((below++)->second);
      searching = true;
    }
  }
  return best;
}

// With a free factor, the distance is |key| tan(angle). The unit vectors, or one and the other's
// opposite, are no further apart than that tangent.
std::optional<RowHit> RowIndex::search_tree(const RowKey& key, double tolerance,
                                            std::optional<double> factor, double near_enough,
                                            std::optional<RowHit> best) const {
  std::optional<PointTree>& tree = factor ? value_tree_ : direction_tree_;
  if (!tree) {
    std::vector<RowKey> points = keys_;
    if (!factor) std::ranges::transform(points, points.begin(), unit_key);
    tree.emplace(std::move(points));
  }
  const double scale = factor ? std::abs(*factor) : 1 / std::sqrt(key_dot(key, key));
  Index rows_left = 0;
  const auto radius = [&] {
    const bool is_done = best && (best->distance <= near_enough || rows_left <= 0);
    return is_done ? -1 : scale * (best ? best->distance : tolerance);
  };
  for (const double sign : factor ? std::vector{*factor} : std::vector{scale, -scale}) {
    rows_left = kRowsAfterMatch;
    tree->search(key_times(key, sign), radius(), [&](Index row) {
      const RowHit hit = fit(key, row, factor);
      if (best ? hit.distance < best->distance : hit.distance <= tolerance) best = hit;
      rows_left -= best ? 1 : 0;
      return radius();
    });
  }
  return best;
}

}  // namespace shardiff
