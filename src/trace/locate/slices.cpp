#include "slices.hpp"

#include <numeric>

#include "fault_map.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

double factor_on(const ShardSummary& piece) { return piece.factor / piece.clip; }

IndexKind slice_kind(const Shape& shape, std::size_t dim) {
  if (shape.size() == 1) return IndexKind::element;
  if (dim + 2 < shape.size()) return IndexKind::slice;
  return dim + 1 == shape.size() ? IndexKind::column : IndexKind::row;
}

// Where the framework has put a shard that is cut in one dimension.
std::optional<SliceMap> placed_shard(const Shape& whole, const ShardSummary& piece) {
  if (!piece.placement || piece.placement->whole != whole) return std::nullopt;
  std::optional<SliceMap> map;
  for (std::size_t dim = 0; dim < whole.size(); ++dim) {
    const Index first = piece.placement->offset[dim];
    if (piece.shape[dim] == whole[dim]) continue;
    if (map || first < 0 || first > whole[dim] - piece.shape[dim]) return std::nullopt;
    map = {dim, std::vector<Index>(piece.shape[dim])};
    std::iota(map->indices.begin(), map->indices.end(), first);
  }
  return map;
}

// A piece's sums along one dimension. Those of an update are of its change.
std::vector<double> sums_of(const ShardSummary& piece, const Whole* before, std::size_t dim) {
  const auto own = piece.margins().along(dim);
  std::vector<double> sums(own.begin(), own.end());
  for (double& sum : sums) sum *= factor_on(piece);
  if (before == nullptr) return sums;
  const auto earlier = std::ranges::find(
      before->held, piece.start, [](const WeightedShard& each) { return each.piece->start; });
  if (earlier == before->held.end() || earlier->piece->shape != piece.shape) return {};
  const auto first = earlier->piece->margins().along(dim);
  if (first.size() != sums.size()) return {};
  for (std::size_t i = 0; i < sums.size(); ++i) sums[i] -= first[i];
  return sums;
}

// How a rank's slices lie in the whole: in its cut dimension, or if it has all, in the outer ones.
std::vector<SliceMap> maps_of(const SharedParameter& parameter, const ShardSummary& start) {
  const ShardSummary& whole = parameter.reference.first();
  if (start.shape != whole.shape) {
    auto map = placed_shard(whole.shape, start);
    if (!map) map = locate_shard(whole.margins(), start.margins());
    return map && whole.margins().shape == whole.shape ? std::vector{*map}
                                                       : std::vector<SliceMap>{};
  }
  std::vector<SliceMap> maps;
  for (std::size_t dim = 0; parameter.same_order && dim < whole.shape.size(); ++dim) {
    if (dim != 0 && dim + 1 != whole.shape.size()) continue;
    SliceMap& map = maps.emplace_back(SliceMap{dim, std::vector<Index>(whole.shape[dim])});
    std::iota(map.indices.begin(), map.indices.end(), 0);
  }
  return maps;
}

struct WrongSlices {
  std::set<Index> indices;
  std::vector<double> own;
  std::vector<double> theirs;
  std::map<Index, std::map<Index, bool>> by_rank;  // whether each slice that it holds is wrong

  [[nodiscard]] std::optional<double> one_factor(double tolerance) const {
    const double factor = best_factor(own, theirs);
    const bool fits = distance(own, theirs, factor) <= tolerance * std::max(std::abs(factor), 1.0);
    const bool is_informative =
        std::ssize(own) > kSpareEquations && distance(own, own, 0) > 8 * tolerance;
    return fits && is_informative ? std::optional(factor) : std::nullopt;
  }
};

}  // namespace

std::optional<SliceMap> locate_shard(const Margins& whole, const Margins& piece) {
  if (whole.sums.empty() || piece.sums.empty() || whole.shape.size() != piece.shape.size())
    return std::nullopt;
  std::vector<std::size_t> cuts;
  for (std::size_t dim = 0; dim < whole.shape.size(); ++dim) {
    if (whole.shape[dim] != piece.shape[dim]) cuts.push_back(dim);
  }
  if (cuts.size() != 1) return std::nullopt;
  const auto all = whole.along(cuts.front());
  const auto own = piece.along(cuts.front());
  const double tolerance = kStartLimit * distance(all, all, 0);
  std::multimap<double, Index> by_sum;
  for (Index index = 0; const double sum : all) by_sum.emplace(sum, index++);
  if (by_sum.rbegin()->first - by_sum.begin()->first <= tolerance) return std::nullopt;
  const auto is_at = [&](std::size_t position, Index index) {
    return position < own.size() && index < std::ssize(all) &&
           std::abs(own[position] - all[index]) <= tolerance;
  };
  SliceMap map{cuts.front(), {}};
  for (std::size_t position = 0; position < own.size(); ++position) {
    Index found = map.indices.empty() ? -1 : map.indices.back() + 1;
    if (found > 0 && is_at(position, found)) {
      map.indices.push_back(found);
      continue;
    }
    // Narrow values make equal sums. The next slice tells them apart.
    found = -1;
    for (auto near = by_sum.lower_bound(own[position] - tolerance);
         near != by_sum.end() && is_at(position, near->second); ++near) {
      if (found < 0 || is_at(position + 1, near->second + 1)) found = near->second;
    }
    if (found < 0 && own[position] != 0) return std::nullopt;
    map.indices.push_back(own[position] == 0 ? -1 : found);
  }
  return map;
}

std::vector<double> joined_margin(const Whole& whole, const Shape& shape, std::size_t dim) {
  std::vector<double> total(shape[dim]);
  for (const auto& each : whole.held) {
    const ShardSummary& piece = *each.piece;
    if (piece.absent || piece.count == 0) continue;
    const Shape own = piece.margins().shape;
    if (own.size() != shape.size() || own[dim] != shape[dim]) return {};
    const auto sums = sums_of(piece, nullptr, dim);
    if (sums.empty()) return {};
    const double weight =
        each.weight * static_cast<double>(std::max<std::size_t>(piece.partial.size(), 1));
    for (std::size_t i = 0; i < total.size(); ++i) total[i] += weight * sums[i];
  }
  return total;
}

Selection selected_slices(const StepGraph& reference, const Shape& shape, std::size_t dim,
                          const std::set<Index>& indices) {
  return {slice_kind(shape, dim), indices, shape[dim],
          vocabulary_sizes(reference).contains(shape[dim])};
}

std::optional<double> narrow_down(const DiagnosisContext& context, const EndComparison& end,
                                  StepFault& fault) {
  const EndResult& result = end.result;
  const SharedParameter& parameter = context.parameter(result.name);
  const bool is_update = result.kind == ResultKind::update;
  const auto kind = is_update ? ShardSummary::Kind::update : ShardSummary::Kind::gradient;
  const auto pair = context.wholes(parameter, kind, context.step);
  const auto before = is_update ? context.wholes(parameter, kind, context.step - 1) : pair;
  if (pair[0].held.size() != 1 || parameter.reference.held.size() != 1) return std::nullopt;
  const ShardSummary& whole = pair[0].first();
  if (whole.shape != parameter.reference.first().shape) return std::nullopt;
  const double tolerance = end.limit_on_values * pair[0].size();

  std::map<std::size_t, WrongSlices> by_dim;
  std::set<Index> ranks;
  for (const auto& each : pair[1].held) {
    const ShardSummary& piece = *each.piece;
    const ShardSummary& start = context.matcher.candidate.ends[piece.start];
    if (piece.count == 0) continue;
    const auto maps = maps_of(parameter, start);
    if (maps.empty() || piece.shape != start.shape || !piece.partial.empty()) return std::nullopt;
    for (const auto& [dim, indices] : maps) {
      const auto own = sums_of(whole, is_update ? &before.front() : nullptr, dim);
      const auto theirs = sums_of(piece, is_update ? &before.back() : nullptr, dim);
      if (std::ssize(own) != whole.shape[dim] || theirs.size() != indices.size()) continue;
      for (std::size_t i = 0; i < theirs.size(); ++i) {
        if (indices[i] < 0) continue;
        const bool is_wrong = std::abs(own[indices[i]] - theirs[i]) > tolerance;
        by_dim[dim].by_rank[piece.rank][indices[i]] = is_wrong;
        if (!is_wrong) continue;
        ranks.insert(piece.rank);
        by_dim[dim].indices.insert(indices[i]);
        by_dim[dim].own.push_back(own[indices[i]]);
        by_dim[dim].theirs.push_back(theirs[i]);
      }
    }
  }
  if (ranks.empty()) return std::nullopt;
  fault.ranks = {ranks.begin(), ranks.end()};
  std::optional<double> factor;
  for (const auto& [dim, wrong] : by_dim) {
    if (wrong.indices.empty()) continue;
    const Index extent = whole.shape[dim];
    const Selection slices =
        selected_slices(context.matcher.reference, whole.shape, dim, wrong.indices);
    if (std::ssize(wrong.indices) < extent && dim == 0) fault.rows = {slices};
    if (std::ssize(wrong.indices) < extent && dim != 0) fault.columns = slices;
    if (!slices.is_private) {
      WrongMap& map = fault.maps.emplace_back(WrongMap{slices.kind, extent});
      for (const auto& [rank, held] : wrong.by_rank) add_strip(map, IndexKind::rank, rank, held);
    }
    if (!factor) factor = wrong.one_factor(tolerance);
  }
  return factor;
}

}  // namespace shardiff
