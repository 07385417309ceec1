// Cuts a result into tiles, and has each tallied.
#include "shardiff/judge/score.hpp"

#include <algorithm>
#include <cmath>

#include "scorer.hpp"
#include "shardiff/backend/cpu/openblas.hpp"
#include "shardiff/numeric/parallel.hpp"
#include "shardiff/numeric/random.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

std::vector<Region> tiles_of(const Reference& reference, const ScoreOptions& options) {
  if (options.only) return {*options.only};
  const Index rows = reference.rows();
  const Index cols = reference.cols();
  const bool sampled = options.sample > 0 && options.sample < rows * cols;
  Index height = reference.tile_rows;
  Index width = reference.tile_cols;
  if (sampled) {
    height = reference.product ? 32 : 1;
    width = reference.row_statistic ? width : 128;
  }
  const Index across = ceil_div(cols, width);
  const Index count = ceil_div(rows, height) * across;
  std::vector<Region> tiles;
  const auto add = [&](Index number) {
    const Index row = number / across * height;
    const Index col = number % across * width;
    tiles.push_back({{row, std::min(height, rows - row)}, {col, std::min(width, cols - col)}});
  };
  const Index wanted =
      sampled ? std::min(count,
                         ceil_div(options.sample, std::min(height, rows) * std::min(width, cols)))
              : count;
  // One random tile from each of `wanted` equal stretches.
  const RandomStream stream(0, "sample");
  for (Index i = 0; i < wanted; ++i) {
    const auto start = [&](Index stretch) {
      return static_cast<Index>(static_cast<__int128>(stretch) * count / wanted);
    };
    add(start(i) + stream.below(start(i + 1) - start(i), i));
  }
  return tiles;
}

// About 1,024 distinct positions of the whole tensor.
std::vector<double> sample_values(const Reference& reference, const Region& region,
                                  const Terms& terms) {
  const Index step = ceil_div(element_count(reference.shape), 1024);
  const auto salt =
      static_cast<std::uint64_t>((region.rows.begin * reference.cols()) + region.cols.begin);
  std::vector<double> samples;
  for (Index block = 0; block < region.size(); block += step) {
    const Index at =
        block + static_cast<Index>(mix_bits(salt + static_cast<std::uint64_t>(block) + 1) %
                                   static_cast<std::uint64_t>(step));
    if (at < region.size() && terms.value[at] != 0 && std::isfinite(terms.value[at]))
      samples.push_back(std::abs(terms.value[at]));
  }
  return samples;
}

// The parts of a tile that lie in different shards, each with its shard's number.
std::vector<std::pair<std::size_t, Region>> parts_of(const Region& tile, const Shards& shards,
                                                     const Shape& shape) {
  if (shards.ranges.empty()) return {{0, tile}};
  const bool by_columns = shards.dim + 1 == std::ssize(shape);
  const Index step = by_columns ? 1 : stride_of(shape, shards.dim) / shape.back();
  const Index period = step * shape[shards.dim];
  const Range along = by_columns ? tile.cols : tile.rows;
  std::vector<std::pair<std::size_t, Region>> parts;
  for (Index at = along.begin; at < along.end();) {
    const auto shard = std::ranges::upper_bound(shards.ranges, at % period / step, {}, &Range::end);
    const Range run{at, std::min(along.end() - at, (shard->end() * step) - (at % period))};
    parts.emplace_back(shard - shards.ranges.begin(),
                       by_columns ? Region{tile.rows, run} : Region{run, tile.cols});
    at = run.end();
  }
  return parts;
}

// What one worker makes of one tile.
struct TileTallies {
  std::vector<double> samples;  // of the reference, to count repeated values
  std::vector<std::vector<std::pair<std::size_t, Tally>>> by_subject;  // each with its shard
};

TileTallies tally_tile(const Reference& reference, const Region& tile,
                       const std::vector<Subject>& subjects, const ScoreOptions& options) {
  const Terms terms = reference.tile(tile);
  TileTallies tallies{sample_values(reference, tile, terms), {}};
  for (const auto& subject : subjects) {
    auto& parts = tallies.by_subject.emplace_back();
    for (const auto& [shard, part] : parts_of(tile, subject.shards, reference.shape))
      parts.emplace_back(shard, tally_part(reference, tile, terms, part, subject, options));
  }
  return tallies;
}

}  // namespace

std::vector<Score> score(const Reference& reference, const std::vector<Subject>& subjects,
                         const ScoreOptions& options) {
  const auto tiles =
      element_count(reference.shape) == 0 ? std::vector<Region>{} : tiles_of(reference, options);
  std::vector<Scorer> scorers;
  scorers.reserve(subjects.size());
  for (const auto& subject : subjects) scorers.emplace_back(reference, subject, options.locate);
  // The workers each call OpenBLAS on a tile of their own.
  const ScopedBlasSetting single_threaded({current_blas_setting().core, 1});
  const double limit = square(max_sigma_limit(element_count(reference.shape)));
  std::vector<double> samples;
  Index seen = 0;
  for (Index first = 0; first < std::ssize(tiles);) {
    const Index wave = worker_count() * (options.stop_early && first == 0 ? 1 : 32);
    std::vector<TileTallies> tallies(std::min(wave, std::ssize(tiles) - first));
    parallel_for(std::ssize(tallies), [&](Index i) {
      tallies[i] = tally_tile(reference, tiles[first + i], subjects, options);
    });
    for (const auto& tile : tallies) {
      seen += tiles[first++].size();
      samples.insert(samples.end(), tile.samples.begin(), tile.samples.end());
      for (std::size_t c = 0; c < subjects.size(); ++c) {
        for (const auto& [shard, part] : tile.by_subject[c]) scorers[c].add(shard, part);
      }
    }
    if (options.stop_early &&
        std::ranges::any_of(scorers, [&](const Scorer& scorer) { return scorer.max_z2() > limit; }))
      break;
  }
  std::vector<Score> scores;
  scores.reserve(subjects.size());
  for (auto& scorer : scorers)
    scores.push_back(scorer.finish(samples, seen == element_count(reference.shape)));
  return scores;
}

}  // namespace shardiff
