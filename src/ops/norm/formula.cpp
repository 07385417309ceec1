#include "shardiff/ops/norm/formula.hpp"

#include <algorithm>
#include <cmath>
#include <memory>
#include <set>

#include "shardiff/judge/sum_reference.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/parallel.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

struct RowStatistics {
  double mean = 0;
  double rstd = 0;
  double mean_square = 0;
  double rstd_drift = 0;  // the relative variance of rstd in fp32
  double mean_drift = 0;  // the variance of mean * rstd in fp32
  double overflowed = 0;  // the size of a square, or their sum, that left the assumed range
};

// The squared relative error of summing in fp32 from first to last. Equal terms make it large.
double replayed_drift(const double* x, Index width, double shift, bool squared) {
  float running = 0;
  double exact = 0;
  double magnitude = 0;
  for (Index i = 0; i < width; ++i) {
    const double term = squared ? square(x[i] - shift) : x[i];
    running += static_cast<float>(term);
    exact += term;
    magnitude += std::abs(term);
  }
  return magnitude > 0 && std::isfinite(running) ? square((running - exact) / magnitude) : 0;
}

// With m a row's mean, r = 1 / sqrt(variance + eps), and the normalised input z = (x - m) r:
//
//   output      = z g + b
//   grad_input  = r (h - mean(h) - z mean(h z)),  where h = dy g
//   grad_weight = the sum over the rows of dy z
//
// The noise is the first-order effect of each rounding on these.
// In fp32 (`wide`), a sum of n terms and a few further steps give r a relative variance of
// (n + 8) U^2 / 4, which is rstd_drift. The mean is as uncertain relative to the row's rms value,
// so m r has that variance times mean(x^2) r^2, which is mean_drift. An element of z then has the
// variance rstd_drift z^2 + mean_drift, and the results multiply that by g^2 or dy^2.
// A cast to the compute type (`narrow`) adds u^2 times the square of what is cast: z, m r, or the
// result.
class NormModel {
 public:
  NormModel(const Problem& problem, Assumptions assumptions)
      : x_(problem.operands.at("input")),
        dy_(problem.find("grad_output").value_or(Tensor())),
        width_(x_.cols()),
        form_(problem.formula_as<NormFormula>()),
        assumptions_(std::move(assumptions)),
        weight_(row_or(problem, "weight", 1)),
        bias_(row_or(problem, "bias", 0)),
        rows_(x_.rows()) {
    parallel_runs(x_.rows(), ceil_div(kGrain, std::max<Index>(width_, 1)),
                  [&](Index begin, Index count) {
                    std::vector<double> x(width_);
                    for (Index row = begin; row < begin + count; ++row) {
                      x_.read(row * width_, width_, x.data());
                      rows_[row] = statistics(x.data());
                    }
                  });
    for (std::size_t row = 0; row < rows_.size() && has_few_statistics(); ++row)
      distinct_rows_.insert(same_bits<std::uint64_t>(rows_[row].rstd));
  }

  // With few different rows, the rounding of their statistics does not average out.
  [[nodiscard]] bool has_few_statistics() const { return distinct_statistics() < kEnoughToAverage; }

  [[nodiscard]] Index distinct_statistics() const { return std::ssize(distinct_rows_); }

  // How much a one-pass variance, which `measured` allows for, can raise the sigma of rstd.
  [[nodiscard]] double one_pass_growth() const {
    double most = 0;
    for (const RowStatistics& s : rows_) most = std::max(most, s.mean_square * square(s.rstd));
    return form_.centred ? std::hypot(1.0, most) : 1;
  }

  [[nodiscard]] double largest_cube() const {
    return rows_.empty() ? 0 : std::pow(std::ranges::max(rows_, {}, &RowStatistics::rstd).rstd, 3);
  }

  [[nodiscard]] double overflowed_size() const {
    return rows_.empty() ? 0 : std::ranges::max(rows_, {}, &RowStatistics::overflowed).overflowed;
  }

  [[nodiscard]] SHARDIFF_VECTORISED Terms output(const Region& region) const {
    Terms terms = normalised(region);
    const Index cols = region.cols.size;
    const double* w = &weight_[region.cols.begin];
    const double* b = &bias_[region.cols.begin];
    if (assumptions_.bound) terms.bound = output_bound(region, terms.value);
    for (Index first = 0; first < region.size(); first += cols) {
#pragma GCC ivdep
      for (Index j = 0; j < cols; ++j) terms.value[first + j] *= w[j];
      if (assumptions_.rounded_before_addend)
        round_all(assumptions_.compute, &terms.value[first], cols);
#pragma GCC ivdep
      for (Index j = 0; j < cols; ++j) {
        const double value = terms.value[first + j] + b[j];
        terms.value[first + j] = value;
        terms.wide[first + j] *= square(w[j]);
        terms.narrow[first + j] = (terms.narrow[first + j] * square(w[j])) + (square(value) / 2);
      }
    }
    return terms;
  }

  // The three terms in grad_input's bracket can cancel, so its error follows their own squares,
  // `size`, and not the result's. `shift` is mean(h) and `along` is mean(h z). Both are sums of n
  // rounded terms, and `scatter` is the square of the size that their errors are relative to. An
  // error in z acts once directly, times `along`, and once through that sum: `leverage`.
  [[nodiscard]] SHARDIFF_VECTORISED Terms grad_input(const Region& region) const {
    Terms terms{.value = std::vector<double>(region.size()),
                .wide = std::vector<double>(region.size()),
                .narrow = std::vector<double>(region.size()),
                .peak = peaks(region)};
    std::vector<double> unit(width_);
    std::vector<double> h(width_);
    const double narrow_normal2 = square(smallest_normal(assumptions_.compute));
    const auto n = static_cast<double>(width_);
    for (Index i = 0; i < region.rows.size; ++i) {
      const RowStatistics s = rows_[region.rows.begin + i];
      x_.read((region.rows.begin + i) * width_, width_, unit.data());
      dy_.read((region.rows.begin + i) * width_, width_, h.data());
      for (Index j = 0; j < width_; ++j) unit[j] = (unit[j] - s.mean) * s.rstd;
      for (Index j = 0; j < width_; ++j) h[j] *= weight_[j];
      // The gradient of a value that was cast is cast too. A product of two short mantissas does
      // not round evenly, so this shifts the result by a few hundredths of a unit.
      if (form_.cast == NormFormula::Cast::normalised)
        round_all(assumptions_.compute, h.data(), width_);
      const double shift = form_.centred ? sum_of(h.data(), width_) / n : 0;
      const double along = dot(h.data(), unit.data(), width_) / n;
      const double h_power = dot(h.data(), h.data(), width_) / n;
      const double scatter =
          (h_power + (lane_sum(width_, [&](Index j) { return square(h[j] * unit[j]); }) / n)) / n;
      const double leverage =
          square(along) + (h_power / 16);  // of an error in `unit` on the result
      // Kernels that expand the centred terms lose this much to cancellation in narrow rows.
      const double expansion =
          form_.centred ? square(2 * kFp32Unit * s.mean_square * std::pow(s.rstd, 3)) * h_power : 0;
      // Subnormal products lose a fixed amount each. That is multiplied by rstd in h, and by its
      // cube in the sum of h x, which is divided by n.
      const double lost = square(s.rstd) + (square(square(s.rstd)) / n);
      // Autograd rounds the variance's gradient in fp32, and then multiplies it by 2 x.
      const double lost_in_variance = s.rstd > 0 ? 1 / square(s.rstd) : 0;
      // Autograd rounds the gradient of a narrow statistic too.
      const double rounded_along =
          form_.narrow_statistic
              ? square(2 * unit_roundoff(form_.narrow_statistic->dtype) * s.rstd * along)
              : 0;
      const Index offset = (i * region.cols.size) - region.cols.begin;
#pragma GCC ivdep
      for (Index j = region.cols.begin; j < region.cols.end(); ++j) {
        const double value = s.rstd * (h[j] - shift - (unit[j] * along));
        const double unit2 = square(unit[j]);
        const double reach = 1 + unit2 + square(s.mean * s.rstd);
        const double size = square(h[j]) + square(shift) +
                            ((1 + unit2) * (scatter + square(along))) + (unit2 * leverage);
        terms.value[offset + j] = value;
        terms.wide[offset + j] =
            (square(s.rstd) *
             ((s.rstd_drift * size) + (s.mean_drift * (leverage + (unit2 * square(shift)))))) +
            expansion + (rounded_along * unit2) +
            ((lost + lost_in_variance) * reach * square(kFp32Subnormal));
        terms.narrow[offset + j] =
            (square(s.rstd) *
             (size + (square(s.mean * s.rstd) * (square(along) + (unit2 * square(shift)))))) +
            (square(value) / 2) + (lost * reach * narrow_normal2);
      }
    }
    if (form_.overflow_at == NormFormula::OverflowAt::cube) spoil_overflowed_rows(region, terms);
    return terms;
  }

  // The terms dy * normalised input, whose column sums are the weight's gradient.
  [[nodiscard]] SHARDIFF_VECTORISED Terms weight_terms(const Region& region) const {
    Terms terms = normalised(region);
    const auto dy = read_region(dy_, region);
    // The errors of equal rows add up as their number, not as its root.
    const double repeats =
        assumptions_.measured && has_few_statistics()
            ? static_cast<double>(rows_.size()) / static_cast<double>(distinct_rows_.size())
            : 1;
    // A term that is cast may be subnormal.
    const double narrow_normal2 = square(smallest_normal(assumptions_.compute));
#pragma GCC ivdep
    for (Index i = 0; i < region.size(); ++i) {
      terms.value[i] *= dy[i];
      terms.wide[i] *= repeats * square(dy[i]);
      terms.narrow[i] =
          repeats * ((terms.narrow[i] * square(dy[i])) + (dy[i] != 0 ? narrow_normal2 : 0));
    }
    // A kernel may form dy x and dy rstd first. What a subnormal product loses is then multiplied
    // by rstd, or by x.
    for (Index i = 0; i < region.rows.size; ++i) {
      const RowStatistics& s = rows_[region.rows.begin + i];
      const double lost = square(kFp32Subnormal) * (square(s.rstd) + s.mean_square);
      for (Index at = i * region.cols.size; at < (i + 1) * region.cols.size; ++at)
        terms.wide[at] += lost;
    }
    return terms;
  }

 private:
  [[nodiscard]] std::vector<double> row_or(const Problem& problem, const char* name,
                                           double fallback) const {
    const auto tensor = problem.find(name);
    return tensor ? read_region(*tensor, {{0, 1}, {0, width_}})
                  : std::vector<double>(width_, fallback);
  }

  [[nodiscard]] SHARDIFF_VECTORISED RowStatistics statistics(const double* x) const {
    const auto n = static_cast<double>(width_);
    const double mean = form_.centred ? sum_of(x, width_) / n : 0;
    const double m2 = lane_sum(width_, [=](Index i) { return square(x[i] - mean); });
    RowStatistics s{mean, 1 / std::sqrt((m2 / n) + form_.eps), (m2 / n) + square(mean)};
    if (form_.variance == NormFormula::Variance::unbiased)
      s.rstd = 1 / std::sqrt((m2 / (n - 1)) + form_.eps);
    if (form_.variance == NormFormula::Variance::epsilon_outside)
      s.rstd = 1 / (std::sqrt(m2 / n) + form_.eps);
    if (form_.cast == NormFormula::Cast::statistic)
      s.rstd = round_to(static_cast<float>(s.rstd), assumptions_.compute);
    if (assumptions_.overflow) {
      double size = form_.overflow_at == NormFormula::OverflowAt::sums ? m2 : 0;
      for (Index i = 0; i < width_; ++i) size = std::max(size, square(x[i] - mean));
      if (size > format_of(*assumptions_.overflow).largest *
                     (1 + (unit_roundoff(*assumptions_.overflow) / 2))) {
        s.overflowed = size;
        s.rstd = 0;
      }
    }
    // Besides the sums: the division, epsilon, the root, an approximate rsqrt and two products.
    constexpr double kOtherRoundings = 8;
    const double drift = square(kFp32Unit) * (n + kOtherRoundings) / 4;
    const double conditioning = form_.centred ? s.mean_square * square(s.rstd) : 0;
    s.rstd_drift = drift + (assumptions_.measured ? replayed_drift(x, width_, mean, true) : 0);
    s.mean_drift =
        (drift + (assumptions_.measured ? replayed_drift(x, width_, 0, false) : 0)) * conditioning;
    // A one-pass variance subtracts two sums that are this much larger than it.
    if (assumptions_.measured) s.rstd_drift += std::min(s.mean_drift * conditioning, 1e-4);
    s.rstd_drift += s.mean_drift / n;  // Welford's running mean enters every squared deviation
    if (const auto& narrow = form_.narrow_statistic) round_statistic(*narrow, m2, s);
    return s;
  }

  void round_statistic(NormFormula::NarrowStatistic narrow, double m2, RowStatistics& s) const {
    using enum NormFormula::NarrowStatistic::Kind;
    const auto n = static_cast<double>(width_);
    const auto scale_with = [&](double nudge) -> double {
      const double sum_or_variance = narrow.kind == sum_of_squares ? m2 : m2 / n;
      const double rounded =
          round_to(static_cast<float>(nudge * (narrow.kind == scale ? s.rstd : sum_or_variance)),
                   narrow.dtype);
      if (narrow.kind == scale) return rounded;
      return 1 / std::sqrt((narrow.kind == variance ? rounded : rounded / n) + form_.eps);
    };
    // Near a tie, the fp32 statistic may have rounded either way.
    const double reach = kMaxSigmas * std::sqrt(s.rstd_drift);
    const double step = scale_with(1 + reach) - scale_with(1 - reach);
    s.rstd = scale_with(1);
    if (step != 0) s.rstd_drift += square(step / s.rstd);
  }

  // Autograd differentiates rsqrt through its cube. Where that overflows, the whole row is lost.
  void spoil_overflowed_rows(const Region& region, Terms& terms) const {
    for (Index i = 0; i < region.rows.size; ++i) {
      const double excess =
          std::pow(rows_[region.rows.begin + i].rstd, 3) / format_of(assumptions_.compute).largest;
      const bool borderline = std::abs(excess - 1) < 16 * unit_roundoff(assumptions_.compute);
      if (excess < 1 && !borderline) continue;
      auto& field = borderline ? terms.wide : terms.value;
      std::fill_n(&field[i * region.cols.size], region.cols.size, HUGE_VAL);
    }
  }

  [[nodiscard]] std::vector<double> peaks(const Region& region) const {
    std::vector<double> peak;
    for (Index row = region.rows.begin; assumptions_.overflow && row < region.rows.end(); ++row) {
      peak.insert(peak.end(), region.cols.size, rows_[row].overflowed);
    }
    return peak;
  }

  [[nodiscard]] Terms normalised(const Region& region) const {
    Terms terms{.value = read_region(x_, region),
                .wide = std::vector<double>(region.size()),
                .narrow = std::vector<double>(region.size()),
                .peak = peaks(region)};
    for (Index i = 0; i < region.rows.size; ++i) {
      const RowStatistics s = rows_[region.rows.begin + i];
#pragma GCC ivdep
      for (Index at = i * region.cols.size; at < (i + 1) * region.cols.size; ++at) {
        const double unit = (terms.value[at] - s.mean) * s.rstd;
        terms.value[at] = unit;
        terms.wide[at] = (s.rstd_drift * square(unit)) + s.mean_drift;
        terms.narrow[at] =
            square(unit) + (square(s.mean * s.rstd) / 2);  // the mean may be rounded too
      }
    }
    if (form_.cast == NormFormula::Cast::normalised || assumptions_.rounded_before_addend)
      round_all(assumptions_.compute, terms.value.data(), region.size());
    return terms;
  }

  // Covers one-pass variances, and statistics that are rounded to the compute type.
  [[nodiscard]] std::vector<double> output_bound(const Region& region,
                                                 const std::vector<double>& unit) const {
    const double u = unit_roundoff(assumptions_.compute);
    const double growth = (static_cast<double>(width_ + 8) * kFp32Unit) + (2 * u);
    std::vector<double> bound(region.size());
    for (Index at = 0; at < region.size(); ++at) {
      const RowStatistics& s = rows_[region.rows.begin + (at / region.cols.size)];
      const Index col = region.cols.begin + (at % region.cols.size);
      const double conditioning = std::max(1.0, s.mean_square * square(s.rstd));
      const double variance_error = 4 * growth * conditioning;
      const double error = (std::abs(unit[at]) * (variance_error + (8 * u))) +
                           (form_.centred ? 2 * growth * std::sqrt(conditioning) : 0);
      bound[at] =
          variance_error > 0.25
              ? HUGE_VAL
              : (std::abs(weight_[col]) * error) +
                    (2 * u * (std::abs(bias_[col]) + (4 * smallest_normal(assumptions_.compute))));
    }
    return bound;
  }

  Tensor x_;
  Tensor dy_;
  Index width_;
  NormFormula form_;
  Assumptions assumptions_;
  std::vector<double> weight_;
  std::vector<double> bias_;
  std::vector<RowStatistics> rows_;

  std::set<std::uint64_t> distinct_rows_;  // by their rstd, up to kEnoughToAverage
};

}  // namespace

std::vector<Role> NormFormula::roles(const TensorMap& tensors) const {
  using enum Role::Kind;
  auto roles = present_roles(
      {{"input", activation, Phase::forward, {kTokenAxis, "width"}},
       {"weight", parameter, Phase::forward, {"width"}, {}, Role::Use::beside},
       {"bias", parameter, Phase::forward, {"width"}, {}, Role::Use::addend},
       {"grad_output", activation, Phase::backward, {kTokenAxis, "width"}, {}, Role::Use::beside},
       {"output", result, Phase::forward, {kTokenAxis, "width"}, {"input", "weight?", "bias?"}},
       {"grad_input",
        result,
        Phase::backward,
        {kTokenAxis, "width"},
        {"input", "grad_output", "weight?"}},
       {"grad_weight", result, Phase::backward, {"width"}, {"input", "grad_output"}},
       {"grad_bias", result, Phase::backward, {"width"}, {"grad_output"}}},
      tensors);
  require_matching_axes(roles, tensors);
  return roles;
}

Reference NormFormula::reference(const Problem& problem, const std::string& result,
                                 const Assumptions& assumptions) const {
  if (result == "grad_bias")
    return column_sum_reference(problem.operands.at("grad_output"), assumptions);
  const auto model = std::make_shared<const NormModel>(problem, assumptions);
  const Tensor& x = problem.operands.at("input");
  Reference reference;
  if (result == "grad_weight") {
    reference =
        column_sum_reference([model](const Region& region) { return model->weight_terms(region); },
                             x.rows(), x.cols(), assumptions);
  } else {
    const bool forward = result == "output";
    reference = rowwise_reference(x.shape(), [=](const Region& region) {
      return forward ? model->output(region) : model->grad_input(region);
    });
    reference.row_statistic = true;
  }
  reference.shared_roundings = model->has_few_statistics() ? 2 : 0;
  reference.measured_growth = model->one_pass_growth();
  reference.has_addend = result == "output" && problem.operands.contains("bias");
  reference.distinct_statistics = model->distinct_statistics();
  reference.overflowed_size = model->overflowed_size();
  if (reference.overflowed_size > 0)
    reference.intermediate =
        overflow_at == OverflowAt::sums ? "a row's sum of squares" : "the square of an input";
  if (overflow_at == OverflowAt::cube &&
      model->largest_cube() > format_of(assumptions.compute).largest) {
    reference.overflowed_size = model->largest_cube();
    reference.intermediate = "(variance + eps)^-1.5, in the backward formula,";
  }
  return reference;
}

}  // namespace shardiff
