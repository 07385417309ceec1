#include "tally.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

// What multiplies each ingredient of an element's variance.
//
// One rounding of x to a type of unit roundoff u errs by at most u |x|. Its variance is about
// 0.18 u^2 x^2, which is taken as u^2 x^2 / 4 within a sum and u^2 x^2 / 2 for the result itself.
// Independent errors add as variances. Every addition rounds a partial sum, whose square is at most
// about P = sum(t^2) + v^2: the first part is a random walk of the terms t, and the second their
// drift to the total v. So K additions give K u^2 P / 4, and R narrow roundings R u^2 P / 4.
// Truncation errs one way, so its K errors add up before they are squared: (K u / 4)^2 P.
// Below the smallest normal the step s is fixed, and a rounding has the variance s^2 / 12.
struct NoiseWeights {
  double accumulation;  // of the squared partial sum, from fp32 additions
  double partials;      // of the same, from narrow roundings
  double wide;
  double narrow;
  double operands;
  double value;
  double floor;
  double lost_terms;   // the same, where a small subnormal term can vanish from every element
  double exact_below;  // an integer sum whose squares total less than this has no error
};

NoiseWeights noise_weights(const Reference& reference, const Arithmetic& a) {
  constexpr double kLeast = std::numeric_limits<double>::min();
  if (reference.exact) return {0, 0, 0, 0, 0, 0, kLeast, 0, -1};
  const auto length = static_cast<double>(reference.length);
  const auto roundings = static_cast<double>(a.roundings);
  const double result_unit = std::max(unit_roundoff(a.result), a.wide_unit);
  const double subnormal = std::max({smallest_normal(a.result) * result_unit,
                                     smallest_normal(a.partial) * unit_roundoff(a.partial),
                                     a.underflow * unit_roundoff(a.partial)});
  // Each product that is subnormal in the accumulator is rounded by up to half a step.
  const double lost_products = length * square(kFp32Subnormal * a.wide_unit / kFp32Unit) / 12;
  const bool sum = reference.length > 0;
  const double coarsest = unit_roundoff(coarser(coarser(a.result, a.partial), a.compute));
  return {
      .accumulation = (square(a.wide_unit) * length / 4) + square(a.truncation * length / 4),
      .partials =
          sum ? (square(unit_roundoff(a.partial)) * roundings / 4) + a.accumulator_variance : 0,
      .wide = square(a.wide_unit / kFp32Unit),
      .narrow = square(std::max(unit_roundoff(a.compute), a.wide_unit)) + square(a.operand_unit),
      .operands = square(a.operand_unit),
      .value = square(result_unit) / 2,
      .floor = std::max((square(subnormal) * (roundings + 1)) + lost_products, kLeast),
      .lost_terms = square(reference.product ? a.underflow * unit_roundoff(a.partial) : subnormal),
      .exact_below = reference.integral && a.accumulator_variance == 0 && a.operand_unit == 0
                         ? 1 / coarsest
                         : -1};
}

// Works through a tile a row at a time, in buffers that stay in cache.
class RowTallier {
 public:
  RowTallier(const Reference& reference, const Region& tile, const Terms& terms,
             const Subject& subject, const ScoreOptions& options, Tally& tally)
      : tile_(tile),
        terms_(terms),
        subject_(subject),
        options_(options),
        tally_(tally),
        weights_(noise_weights(reference, subject.arithmetic)),
        limit2_(square(max_sigma_limit(subject.actual.size()))),
        full_cols_(reference.cols()),
        n_(tally.region.cols.size),
        zeros_(n_),
        value_(n_),
        actual_(n_),
        variance_(n_),
        systematic_(n_),
        inner_(n_),
        running_(n_),
        clearness_(n_),
        z2_(n_) {}

  SHARDIFF_VECTORISED void add_row(Index i) {
    offset_ = ((tally_.region.rows.begin + i - tile_.rows.begin) * tile_.cols.size) +
              tally_.region.cols.begin - tile_.cols.begin;
    first_ = ((tally_.region.rows.begin + i) * full_cols_) + tally_.region.cols.begin;
    subject_.actual.read(first_, n_, actual_.data());
    std::copy_n(field(&Terms::value), n_, value_.begin());
    measure();
    double worst = largest_magnitude(z2_.data(), n_);
    double variance = sum_of(variance_.data(), n_);
    Index judged = n_;
    if (!std::isfinite(worst) || !std::isfinite(variance) || options_.overflow) {
      judged -= set_aside_special_elements();
      worst = largest_magnitude(z2_.data(), n_);
      variance = sum_of(variance_.data(), n_);
    }
    tally_.judged += judged;
    tally_.occupied += count_occupied();
    tally_.z2 += sum_of(z2_.data(), n_);
    tally_.z4 += dot(z2_.data(), z2_.data(), n_);
    tally_.variance += variance;
    tally_.most_variance = std::max(tally_.most_variance, largest_magnitude(variance_.data(), n_));
    tally_.most_inner = std::max(tally_.most_inner, largest_magnitude(inner_.data(), n_));
    tally_.most_accumulation =
        std::max(tally_.most_accumulation, largest_magnitude(systematic_.data(), n_));
    tally_.rounded_again = tally_.rounded_again || shows_more_than_one_rounding();
    tally_.most_cast =
        std::max(tally_.most_cast, weights_.narrow * largest_magnitude(field(&Terms::narrow), n_));
    if (tally_.max_z2.beaten_by(worst))
      tally_.max_z2.offer(worst, first_ + (std::ranges::find(z2_, worst) - z2_.begin()));
    if (options_.locate) note_outliers();
    regress(variance > 0 ? static_cast<double>(judged) / variance : 0);
  }

 private:
  [[nodiscard]] const double* field(std::vector<double> Terms::* which) const {
    return (terms_.*which).empty() ? zeros_.data() : (terms_.*which).data() + offset_;
  }

  void measure() {
    const NoiseWeights w = weights_;
    const double* squares = field(&Terms::squares);
    const double* span = field(&Terms::span);
    const double* wide = field(&Terms::wide);
    const double* narrow = field(&Terms::narrow);
#pragma GCC ivdep
    for (Index j = 0; j < n_; ++j) {
      const double value2 = square(value_[j]);
      const double running = std::max(squares[j] + value2, span[j]);
      const double systematic = (w.wide * wide[j]) + (w.accumulation * running);
      const double inner = systematic + (w.partials * running);
      const double variance =
          inner + (w.narrow * narrow[j]) + (w.operands * squares[j]) + (w.value * value2) + w.floor;
      systematic_[j] = systematic + w.lost_terms;
      inner_[j] = inner;
      variance_[j] = squares[j] <= w.exact_below ? 0x1p-60 : variance;
      running_[j] = running;
      const double precision = 1 / variance_[j];
      clearness_[j] = value2 * precision;
      z2_[j] = square(actual_[j] - value_[j]) * precision;
    }
  }

  // One rounding and the fp32 additions leave at most u |v| + 3 sigma, and (a + b)^2 <= 2a^2 +
  // 2b^2.
  [[nodiscard]] bool shows_more_than_one_rounding() const {
    Index count = 0;
    for (Index j = 0; weights_.partials > 0 && j < n_; ++j) {
      const double most =
          (4 * weights_.value * square(value_[j])) + (18 * systematic_[j]) + weights_.floor;
      count += square(actual_[j] - value_[j]) > most ? 1 : 0;
    }
    return count > 0;
  }

  [[nodiscard]] Index count_occupied() const {
    Index count = 0;
    for (Index j = 0; j < n_; ++j) count += std::abs(value_[j]) + std::abs(actual_[j]) > 0 ? 1 : 0;
    return count;
  }

  [[nodiscard]] bool overflow_explains(Index j) {
    if (!options_.overflow) return false;
    const double largest = format_of(*options_.overflow).largest;
    const double peak = std::max(field(&Terms::peak)[j], std::abs(value_[j]));
    const bool saturated = std::abs(actual_[j]) == largest && std::abs(value_[j]) > largest;
    const double margin = 1 + (2 * unit_roundoff(*options_.overflow));
    if ((std::isfinite(actual_[j]) && !saturated) ||
        (peak * margin) + (kMaxSigmas * std::sqrt(variance_[j])) < largest)
      return false;
    tally_.excused_peak.offer(peak, first_ + j);
    return true;
  }

  // Returns how many elements are left out.
  Index set_aside_special_elements() {
    Index left_out = 0;
    for (Index j = 0; j < n_; ++j) {
      const bool finite = std::isfinite(actual_[j]);
      const bool undefined = std::isfinite(value_[j])
                                 ? std::isinf(variance_[j])
                                 : !finite || std::isinf(field(&Terms::wide)[j]);
      const bool excused = !undefined && std::isfinite(value_[j]) && overflow_explains(j);
      if (!undefined && !excused && std::isfinite(z2_[j]) && std::isfinite(variance_[j])) continue;
      tally_.unjudged += undefined ? 1 : 0;
      tally_.excused += excused ? 1 : 0;
      left_out += undefined || excused ? 1 : 0;
      z2_[j] = undefined || excused ? 0 : HUGE_VAL;
      value_[j] = actual_[j] = variance_[j] = systematic_[j] = inner_[j] = running_[j] =
          clearness_[j] = 0;
    }
    return left_out;
  }

  void note_outliers() {
    for (Index j = 0; j < n_; ++j) {
      if (z2_[j] > limit2_) tally_.outliers.push_back(first_ + j);
      if (!terms_.bound.empty() && std::abs(actual_[j] - value_[j]) > field(&Terms::bound)[j])
        ++tally_.beyond_bound;
    }
  }

  // Regresses actual - round(reference) on the reference, with the row scaled by its rms sigma.
  void regress(double weight) {
    std::vector<double>& products = z2_;
    std::ranges::copy(value_, products.begin());
    round_all(subject_.arithmetic.result, products.data(), n_);
    Index inexact = 0;
    for (Index j = 0; j < n_; ++j) inexact += actual_[j] != products[j] ? 1 : 0;
    tally_.inexact += inexact;
#pragma GCC ivdep
    for (Index j = 0; j < n_; ++j) products[j] = (actual_[j] - products[j]) * value_[j] * weight;
    const double value_squared = dot(value_.data(), value_.data(), n_);
    tally_.value_squared += value_squared;
    tally_.vv_squared += lane_sum(n_, [&](Index j) { return square(weight * square(value_[j])); });
    // A row of zeros has no part in the slope, and so none in its bias.
    if (value_squared > 0) {
      tally_.running += weight * sum_of(running_.data(), n_);
      tally_.systematic += weight * sum_of(systematic_.data(), n_);
    }
    tally_.rows.push_back({sum_of(products.data(), n_), weight * value_squared,
                           dot(products.data(), products.data(), n_),
                           largest_magnitude(clearness_.data(), n_)});
#pragma GCC ivdep
    for (Index j = 0; j < std::ssize(tally_.column_ve); ++j) {
      tally_.column_ve[j] += products[j];
      tally_.column_vv[j] += weight * square(value_[j]);
    }
  }

  Region tile_;
  const Terms& terms_;
  const Subject& subject_;
  const ScoreOptions& options_;
  Tally& tally_;
  NoiseWeights weights_;
  double limit2_;
  Index full_cols_;
  Index n_;
  Index offset_ = 0;
  Index first_ = 0;
  std::vector<double> zeros_, value_, actual_, variance_, systematic_, inner_, running_, clearness_,
      z2_;
};

}  // namespace

double max_sigma_limit(Index elements) {
  // The largest of n errors keeps growing, and 6 was only measured up to 2^26.
  return kMaxSigmas +
         (std::max(0.0, std::log2(static_cast<double>(elements)) - kMeasuredDoublings) *
          kSigmasPerDoubling);
}

Tally tally_part(const Reference& reference, const Region& tile, const Terms& terms,
                 const Region& part, const Subject& subject, const ScoreOptions& options) {
  Tally tally{.region = part};
  if (reference.rows() > 1) {
    tally.column_ve.resize(part.cols.size);
    tally.column_vv.resize(part.cols.size);
  }
  RowTallier rows(reference, tile, terms, subject, options, tally);
  for (Index i = 0; i < part.rows.size; ++i) rows.add_row(i);
  return tally;
}

double sigma_growth(const Reference& reference, const Arithmetic& from, const Arithmetic& to) {
  if (reference.exact) return 1;
  const NoiseWeights a = noise_weights(reference, from);
  const NoiseWeights b = noise_weights(reference, to);
  const double of_sums = reference.length > 0 ? (b.accumulation + b.partials + b.operands) /
                                                    (a.accumulation + a.partials + a.operands)
                                              : 1;
  return std::sqrt(std::max({1.0, of_sums, from.compute == to.compute ? 1 : b.narrow / a.narrow}));
}

}  // namespace shardiff
