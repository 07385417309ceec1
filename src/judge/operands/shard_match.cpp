#include "shardiff/judge/shard_match.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>
#include <set>

#include "shardiff/diff/gap.hpp"
#include "shardiff/judge/thresholds.hpp"

namespace shardiff {
namespace {

Tensor shard_of(const Tensor& tensor, int dim, Range range) {
  return dim < 0 ? slice(tensor.flattened(), 0, range) : slice(tensor, dim, range);
}

// The first few elements rule out most pairs cheaply.
bool same_shard(const Tensor& expected, const Tensor& actual, const SameValues& same) {
  return same(first_elements(expected, 256), first_elements(actual, 256)) && same(expected, actual);
}

// The last flat shard is short, and in another rank's place its padding of zeros shows.
bool holds_padded_shard(const Tensor& held, const Tensor& last, const SameValues& same) {
  const Range padding{last.size(), held.size() - last.size()};

  // A shard that was lost would match a blank one.
  return padding.size > 0 && !is_blank(last) && is_blank(slice(held, 0, padding)) &&
         same_shard(last, slice(held, 0, {0, last.size()}), same);
}

std::string describe_match(const ShardMatch& match, const std::vector<Index>& numbers) {
  Strings order;
  for (const Index number : numbers) order.push_back(number < 0 ? "?" : std::to_string(number));
  constexpr std::size_t kShown = 16;
  if (order.size() > kShown) {
    order.resize(kShown);
    order.emplace_back("...");
  }
  const std::string along =
      match.dim < 0 ? "the flat shards" : fmt::format("the shards along dimension {}", match.dim);
  return fmt::format("{} are {}, in place of 0 to {}{}", along, joined(order, ", "),
                     numbers.size() - 1,
                     match.cause == Cause::duplicate_shard ? ": one is there twice" : "");
}

std::optional<ShardMatch> match_along(const Tensor& expected, const Tensor& actual, int dim,
                                      std::vector<Range> places, const SameValues& same) {
  const Index extent = dim < 0 ? expected.size() : expected.extent(dim);
  const auto proper = chunks(extent, std::ssize(places));
  ShardMatch match{dim, std::move(places), {}, Cause::shard_order, ""};
  std::vector<Index> numbers;
  for (std::size_t i = 0; i < match.place.size(); ++i) {
    const Range place = match.place[i];
    std::vector<Range> sources{place};
    for (const Range other : proper)
      sources.push_back({std::min(other.begin, extent - place.size), place.size});
    const auto found = std::ranges::find_if(sources, [&](Range source) {
      return same_shard(shard_of(expected, dim, source), shard_of(actual, dim, place), same);
    });
    if (found != sources.end()) {
      match.source.push_back(*found);
      numbers.push_back(found == sources.begin() ? static_cast<Index>(i)
                                                 : found - sources.begin() - 1);
    } else if (dim < 0 && holds_padded_shard(shard_of(actual, dim, place),
                                             shard_of(expected, dim, proper.back()), same)) {
      match.place[i].size = proper.back().size;
      match.source.push_back(proper.back());
      numbers.push_back(std::ssize(proper) - 1);
    } else {
      return std::nullopt;
    }
  }
  // A shard that was lost matches any blank one.
  const auto in_place_or_blank = [&](Range source, Range place) {
    const Tensor shard = shard_of(expected, dim, source);
    return source == place || measure_gap(shard, shard).expected_max == 0;
  };
  if (std::ranges::equal(match.source, match.place, in_place_or_blank)) return std::nullopt;
  if (std::set(numbers.begin(), numbers.end()).size() < numbers.size())
    match.cause = Cause::duplicate_shard;
  match.evidence = describe_match(match, numbers);
  return match;
}

}  // namespace

std::optional<ShardMatch> match_shards(const Tensor& expected, const Joined& actual, Index ranks,
                                       const SameValues& same) {
  const bool flat = actual.is(Placement::Kind::flat);
  if (expected.size() == 0) return std::nullopt;
  if (flat || actual.is(Placement::Kind::shard)) {
    std::vector<Range> places;
    for (const auto& piece : actual.chunks) {
      if (!places.empty() && actual.range_of(piece).begin < places.back().end())
        break;  // a second copy begins
      places.push_back(actual.range_of(piece));
    }
    if (auto match =
            match_along(expected, actual.tensor(), flat ? -1 : actual.placement.dim, places, same))
      return match;
  }
  const auto groups = possible_groups(ranks);
  for (const MeshAxis& group : groups | std::views::drop(1) | std::views::reverse) {
    const Index shards = group.size;
    for (int dim = 0; dim <= expected.dimensions(); ++dim) {
      const int along = dim == expected.dimensions() ? -1 : dim;
      const Index extent = along < 0 ? expected.size() : expected.extent(dim);
      // A few lone numbers can match others by chance.
      if (extent < shards || expected.size() < kFewestInShard * shards) continue;
      if (auto match = match_along(expected, actual.tensor(), along, chunks(extent, shards), same))
        return match;
    }
  }
  // Gate and up are 2 sections and QKV 3. With grouped queries, q counts as up to 8 of them.
  constexpr Index kMostSections = 10;
  for (Index sections = 2; sections <= kMostSections && ranks > 1; ++sections) {
    for (int dim = 0; dim < expected.dimensions(); ++dim) {
      const Index pieces = ranks * sections;
      if (expected.extent(dim) % pieces != 0 || expected.size() < kFewestToFit * pieces ||
          pieces > 256)
        continue;
      auto match =
          match_along(expected, actual.tensor(), dim, chunks(expected.extent(dim), pieces), same);
      if (!match) continue;
      match->sections = sections;
      match->evidence = fmt::format("with {} pieces on each rank, {}", sections, match->evidence);
      return match;
    }
  }
  return std::nullopt;
}

}  // namespace shardiff
