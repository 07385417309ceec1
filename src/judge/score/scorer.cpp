#include "scorer.hpp"

#include <algorithm>
#include <cmath>

#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// Rows or columns beyond this many share clusters, which keeps memory constant.
constexpr Index kMostClusters = 65536;
constexpr Index kMostClustersOfShard = 512;

Tally empty_total(const Reference& reference, Index most_clusters) {
  Tally total;
  total.rows.resize(std::min(reference.rows(), most_clusters));
  total.column_ve = total.column_vv =
      std::vector<double>(reference.rows() > 1 ? std::min(reference.cols(), most_clusters) : 0);
  return total;
}

void add_tally(Tally& total, const Tally& tile) {
  for (const auto count : {&Tally::judged, &Tally::unjudged, &Tally::occupied, &Tally::inexact,
                           &Tally::excused, &Tally::beyond_bound})
    total.*count += tile.*count;
  for (const auto sum : {&Tally::z2, &Tally::z4, &Tally::variance, &Tally::value_squared,
                         &Tally::vv_squared, &Tally::running, &Tally::systematic})
    total.*sum += tile.*sum;
  total.rounded_again = total.rounded_again || tile.rounded_again;
  for (const auto most :
       {&Tally::most_variance, &Tally::most_inner, &Tally::most_cast, &Tally::most_accumulation})
    total.*most = std::max(total.*most, tile.*most);
  for (const auto greatest : {&Tally::max_z2, &Tally::excused_peak}) {
    if ((tile.*greatest).at >= 0)
      (total.*greatest).offer((tile.*greatest).value, (tile.*greatest).at);
  }
  for (Index i = tile.region.rows.begin; const Cluster& row : tile.rows) {
    Cluster& cluster = total.rows[i++ % std::ssize(total.rows)];
    cluster = {cluster.ve + row.ve, cluster.vv + row.vv, cluster.ve_squared + row.ve_squared,
               std::max(cluster.clearest, row.clearest)};
  }
  for (Index j = 0; j < std::ssize(tile.column_ve); ++j) {
    const Index at = (tile.region.cols.begin + j) % std::ssize(total.column_ve);
    total.column_ve[at] += tile.column_ve[j];
    total.column_vv[at] += tile.column_vv[j];
  }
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

}  // namespace

Scorer::Scorer(const Reference& reference, const Subject& subject, bool locate)
    : reference_(reference),
      subject_(subject),
      total_(empty_total(reference, kMostClusters)),
      shards_(subject.shards.ranges.size(), empty_total(reference, kMostClustersOfShard)) {
  if (!locate) return;
  score_.outliers.rows.resize(reference.rows());
  score_.outliers.cols.resize(reference.cols());
}

void Scorer::add(std::size_t shard, const Tally& part) {
  add_tally(total_, part);
  if (!shards_.empty()) add_tally(shards_[shard], part);
  Outliers& outliers = score_.outliers;
  for (const Index at : part.outliers)
    outliers.rows[at / reference_.cols()] = outliers.cols[at % reference_.cols()] = true;
  outliers.count += std::ssize(part.outliers);
}

Score Scorer::finish(const std::vector<double>& samples, bool seen_whole) {
  describe(independent_elements(samples, std::max<Index>(total_.judged, 1)));
  const Tested whole = tested(total_, score_.independent, reference_.shared_roundings);
  score_.slope = whole.slope;
  score_.rms_limit = whole.rms_limit;
  score_.excess = whole.excess;
  score_.power.whole = whole.power;
  test_shards();
  if (seen_whole) {
    state_power_in_parts();
  } else {
    score_.power.shard = HUGE_VAL;
  }
  return std::move(score_);
}

void Scorer::describe(double independent) {
  const auto judged = static_cast<double>(std::max<Index>(total_.judged, 1));
  const auto occupied = static_cast<double>(std::max<Index>(total_.occupied, 1));
  score_.judged = total_.judged;
  score_.occupied = total_.occupied;
  score_.independent = independent;
  score_.unjudged = total_.unjudged;
  score_.rms = std::sqrt(total_.z2 / judged);
  score_.max = {std::sqrt(total_.max_z2.value), total_.max_z2.at};
  score_.density = occupied / judged;
  score_.dense_rms = std::sqrt(total_.z2 / occupied);
  score_.inexact = static_cast<double>(total_.inexact) / occupied;
  score_.kurtosis = total_.z2 > 0 ? total_.z4 * occupied / square(total_.z2) : 0;
  score_.max_limit = max_sigma_limit(subject_.actual.size());
  score_.relative_noise =
      total_.value_squared > 0 ? std::sqrt(total_.variance / total_.value_squared) : 0;
  score_.inner_sigma = std::sqrt(total_.most_inner);
  score_.accumulation_sigma = std::sqrt(total_.most_accumulation);
  score_.is_rounded_once = !total_.rounded_again && total_.occupied >= kEnoughDifferences;
  score_.cast_sigma = std::sqrt(total_.most_cast);
  score_.excused = total_.excused;
  score_.excused_peak = total_.excused_peak;
  score_.outliers.beyond_bound = total_.beyond_bound;
}

// The relative error that an element this many sigmas from zero, squared, cannot hide.
double Scorer::found_in_element(double clearness, bool shows_spread) const {
  const auto& allowances = subject_.allowances;
  const double growth =
      allowances ? sigma_growth(reference_, subject_.arithmetic,
                                shows_spread ? allowances->anywhere : allowances->if_small)
                 : 1;
  const double in_fp32 =
      std::min(1.0, total_.systematic / static_cast<double>(std::max<Index>(total_.judged, 1)));
  const double measured = std::sqrt(1 + (in_fp32 * (square(reference_.measured_growth) - 1)));
  // A result that should be exact still only moves by whole steps.
  return std::max(kSigmasAlwaysFound * growth * measured / std::sqrt(clearness),
                  4 * unit_roundoff(subject_.arithmetic.result));
}

Scorer::Tested Scorer::tested(const Tally& tally, double independent,
                              double shared_roundings) const {
  const auto judged = static_cast<double>(std::max<Index>(tally.judged, 1));
  // An addend that is added to rounded values is rounded alike all down its column.
  const auto columns = std::ranges::count_if(tally.column_vv, [](double vv) { return vv > 0; });
  if (reference_.has_addend && columns > 0 && columns < kEnoughToAverage) shared_roundings += 1;
  const SlopeTest slope = test_slope(tally, reference_, subject_, independent, shared_roundings);

  const double rms_limit =
      kRmsLimit +
      (kRmsChance /
       std::sqrt(subject_.arithmetic.roundings <= kLongestLuckyChain ? independent : judged));
  double clearest = 0;
  for (const Cluster& row : tally.rows) clearest = std::max(clearest, row.clearest);
  return {
      slope.slope,
      rms_limit,
      {std::sqrt(tally.z2 / judged) / rms_limit, std::sqrt(tally.max_z2.value) / score_.max_limit,
       std::abs(slope.slope) / slope.limit},
      std::min(slope.finds, found_in_element(clearest, independent >= kElementsThatShowSpread))};
}

void Scorer::test_shards() {
  score_.power.shard = shards_.empty() ? score_.power.whole : 0;
  double worst = 1;
  for (const Tally& shard : shards_) {
    // A row shares its statistic, or the bias of its sum across ranks, and a few rows do not
    // average that out.
    const bool rows_share_errors =
        reference_.row_statistic ||
        (subject_.arithmetic.roundings > 1 && bytes_of(subject_.arithmetic.partial) < 4);
    const auto rows =
        std::ranges::count_if(shard.rows, [](const Cluster& row) { return row.vv > 0; });
    const double shared =
        rows_share_errors && rows < kEnoughToAverage && rows < reference_.rows() ? 2 : 0;
    const double share =
        static_cast<double>(shard.judged) / static_cast<double>(std::max<Index>(total_.judged, 1));
    const Tested own = tested(shard, std::max(1.0, share * score_.independent),
                              std::max(reference_.shared_roundings, shared));
    score_.shard_slopes.push_back(own.slope);
    score_.excess.rms = std::max(score_.excess.rms, own.excess.rms);
    score_.excess.slope = std::max(score_.excess.slope, own.excess.slope);
    if (shard.value_squared > 0) score_.power.shard = std::max(score_.power.shard, own.power);
    if (const double excess = std::max({own.excess.rms, own.excess.max, own.excess.slope});
        excess > worst) {
      worst = excess;
      score_.worst_shard = &shard - shards_.data();
    }
  }
}

void Scorer::state_power_in_parts() {
  if (total_.value_squared == 0) return;
  const bool many = score_.independent >= kElementsThatShowSpread;
  const double mean_square = total_.value_squared / static_cast<double>(total_.judged);
  score_.power.element = found_in_element(mean_square / total_.most_variance, many);
  if (reference_.rows() > kMostClusters) return;
  double faintest = HUGE_VAL;
  for (const Cluster& row : total_.rows) {
    if (row.clearest > 0) faintest = std::min(faintest, row.clearest);
  }
  score_.power.row =
      reference_.rows() == 1
          ? score_.power.whole
          : found_in_element(faintest, many && std::min(reference_.rows(), reference_.cols()) >=
                                                   kRowsThatShowSpread);
}

}  // namespace shardiff
