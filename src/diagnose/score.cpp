#include "shardiff/diagnose/score.hpp"

#include <algorithm>
#include <cmath>

#include "shardiff/backend/cpu/openblas.hpp"
#include "shardiff/diagnose/tally.hpp"
#include "shardiff/numeric/parallel.hpp"
#include "shardiff/numeric/random.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// Rows or columns beyond this many share clusters, which keeps memory constant.
constexpr Index kMostClusters = 65536;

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

void add_tally(Tally& total, Outliers& outliers, const Tally& tile, Index cols) {
  for (const auto count :
       {&Tally::judged, &Tally::unjudged, &Tally::occupied, &Tally::excused, &Tally::beyond_bound})
    total.*count += tile.*count;
  for (const auto sum :
       {&Tally::z2, &Tally::z4, &Tally::variance, &Tally::value_squared, &Tally::systematic})
    total.*sum += tile.*sum;
  for (const auto most : {&Tally::most_inner, &Tally::most_cast})
    total.*most = std::max(total.*most, tile.*most);
  for (const auto greatest : {&Tally::max_z2, &Tally::excused_peak}) {
    if ((tile.*greatest).at >= 0)
      (total.*greatest).offer((tile.*greatest).value, (tile.*greatest).at);
  }
  for (Index i = tile.region.rows.begin; const Cluster& row : tile.rows) {
    Cluster& cluster = total.rows[i++ % kMostClusters];
    cluster = {cluster.ve + row.ve, cluster.vv + row.vv, cluster.ve_squared + row.ve_squared};
  }
  for (Index j = 0; j < std::ssize(tile.column_ve); ++j) {
    total.column_ve[(tile.region.cols.begin + j) % kMostClusters] += tile.column_ve[j];
    total.column_vv[(tile.region.cols.begin + j) % kMostClusters] += tile.column_vv[j];
  }
  total.samples.insert(total.samples.end(), tile.samples.begin(), tile.samples.end());
  for (const Index at : tile.outliers) outliers.rows[at / cols] = outliers.cols[at % cols] = true;
  outliers.count += std::ssize(tile.outliers);
}

// Equal values round alike, so only distinct ones count as independent evidence. Their number
// follows from how many pairs in a sample are equal.
double independent_elements(std::vector<double> samples, Index judged) {
  std::ranges::sort(samples);
  double equal_pairs = 0;
  for (std::size_t i = 1, run = 0; i < samples.size(); ++i) {
    run = samples[i] == samples[i - 1] ? run + 1 : 0;
    equal_pairs += static_cast<double>(run);
  }
  const auto size = static_cast<double>(samples.size());
  const double share = size > 1 ? equal_pairs / (size * (size - 1) / 2) : 0;
  return 1 / (share + ((1 - share) / static_cast<double>(judged)));
}

// Sets the slope, and the largest that chance and correct arithmetic can give it.
void fit_slope(Score& score, const Tally& total, const Reference& reference,
               const Arithmetic& arithmetic, double independent) {
  Cluster all;

  for (const Cluster& row : total.rows) {
    all = {all.ve + row.ve, all.vv + row.vv, all.ve_squared + row.ve_squared};
  }
  score.slope_limit = HUGE_VAL;
  if (!(all.vv > 0) || !std::isfinite(all.ve) || !std::isfinite(all.vv)) return;
  score.slope = all.ve / all.vv;
  constexpr double kFewest = 32;  // below this, a standard error is itself a guess
  if (!arithmetic.test_slope || independent < kFewest) return;

  double by_row = 0;
  double row_excess = 0;
  for (const Cluster& row : total.rows) {
    if (row.vv == 0 || total.rows.size() == 1) continue;
    by_row += square(row.ve - (score.slope * row.vv));
    row_excess += (square(row.ve - (score.slope * row.vv)) - row.ve_squared) / row.vv;
  }
  double by_column = 0;
  for (std::size_t j = 0; j < total.column_ve.size(); ++j)
    by_column += square(total.column_ve[j] - (score.slope * total.column_vv[j]));
  const double repeats = static_cast<double>(total.judged) / independent;
  // The model's own figure keeps the error from being zero where nearly every element is exact.
  const double modelled = 0.04 * all.vv;
  const double standard_error =
      std::sqrt(std::max({by_row, by_column, repeats * std::max(all.ve_squared, modelled)})) /
      all.vv;
  const double spread = std::sqrt(std::max(0.0, row_excess / all.vv));

  const double unit = std::max(unit_roundoff(arithmetic.compute), arithmetic.wide_unit);

  const double drift = 1.5 * std::sqrt(total.systematic / all.vv);
  score.slope_limit =
      (6 * standard_error) + spread + drift + (reference.shared_roundings * unit) +
      (4 * arithmetic.operand_unit) +
      (static_cast<double>(arithmetic.roundings) * square(unit_roundoff(arithmetic.partial))) +
      (2 * arithmetic.accumulator_variance);
}

void finish_score(Score& score, const Tally& total, const Reference& reference,
                  const Claim& claim) {
  const auto judged = static_cast<double>(std::max<Index>(total.judged, 1));
  const double independent = independent_elements(total.samples, std::max<Index>(total.judged, 1));
  score.judged = total.judged;
  score.independent = independent;
  score.unjudged = total.unjudged;
  score.rms = std::sqrt(total.z2 / judged);
  score.max = {std::sqrt(total.max_z2.value), total.max_z2.at};
  const auto occupied = static_cast<double>(std::max<Index>(total.occupied, 1));
  score.density = occupied / judged;
  score.dense_rms = std::sqrt(total.z2 / occupied);
  score.kurtosis = total.z2 > 0 ? total.z4 * occupied / square(total.z2) : 0;
  score.max_limit = max_sigma_limit(claim.actual.size());
  // Past 16 roundings, equal values that all err one way are a loss of precision, not bad luck.
  score.rms_limit =
      1.5 + (4.5 / std::sqrt(claim.arithmetic.roundings <= 16 ? independent : judged));
  score.relative_noise =
      total.value_squared > 0 ? std::sqrt(total.variance / total.value_squared) : 0;
  score.inner_sigma = std::sqrt(total.most_inner);
  score.cast_sigma = std::sqrt(total.most_cast);
  score.excused = total.excused;
  score.excused_peak = total.excused_peak;
  score.outliers.beyond_bound = total.beyond_bound;
  fit_slope(score, total, reference, claim.arithmetic, independent);
}

}  // namespace

std::vector<Score> score(const Reference& reference, const std::vector<Claim>& claims,
                         const ScoreOptions& options) {
  const auto tiles =
      element_count(reference.shape) == 0 ? std::vector<Region>{} : tiles_of(reference, options);
  std::vector<Score> scores(claims.size());
  std::vector<Tally> totals(claims.size());
  for (std::size_t c = 0; c < claims.size(); ++c) {
    totals[c].rows.resize(std::min(reference.rows(), kMostClusters));
    totals[c].column_ve = totals[c].column_vv =
        std::vector<double>(reference.rows() > 1 ? std::min(reference.cols(), kMostClusters) : 0);
    if (!options.locate) continue;
    scores[c].outliers.rows.resize(reference.rows());
    scores[c].outliers.cols.resize(reference.cols());
  }
  // The workers each call OpenBLAS on a tile of their own.
  const ScopedBlasSetting single_threaded({current_blas_setting().core, 1});
  const double limit = square(max_sigma_limit(element_count(reference.shape)));
  for (Index first = 0; first < std::ssize(tiles);) {
    const Index wave = worker_count() * (options.stop_early && first == 0 ? 1 : 32);
    std::vector<std::vector<Tally>> tallies(std::min(wave, std::ssize(tiles) - first));
    parallel_for(std::ssize(tallies), [&](Index i) {
      const Terms terms = reference.tile(tiles[first + i]);
      for (const auto& claim : claims)
        tallies[i].push_back(tally_tile(reference, tiles[first + i], terms, claim, options));
    });
    for (const auto& tile : tallies) {
      for (std::size_t c = 0; c < claims.size(); ++c)
        add_tally(totals[c], scores[c].outliers, tile[c], reference.cols());
    }
    first += std::ssize(tallies);
    if (options.stop_early &&
        std::ranges::any_of(totals, [&](const Tally& total) { return total.max_z2.value > limit; }))
      break;
  }
  for (std::size_t c = 0; c < claims.size(); ++c)
    finish_score(scores[c], totals[c], reference, claims[c]);
  return scores;
}

}  // namespace shardiff
