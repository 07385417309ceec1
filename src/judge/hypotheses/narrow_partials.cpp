// A sum that is cut into slices, by split-K or into micro-batches, whose totals are kept in 16
// bits.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <ranges>
#include <set>

#include "shardiff/backend/schedule.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

struct Slicing {
  Index length;
  bool rounds_slices;
  bool rounds_total;  // after each slice is added
  bool separate_addend;
};

// Replays ways of slicing on a few elements, to find one that gives their very bits.
class SliceReplay {
 public:
  SliceReplay(const Suspect& suspect, const Region& region, DType dtype)
      : terms_(suspect.reference.length), dtype_(dtype), actual_(suspect.values_in(region)) {
    lengths_.insert(terms_);
    for (Index count = 2; count <= std::min<Index>(terms_, 64); ++count) {
      for (const Index grain : {1, 8, 64})
        lengths_.insert(split_k_slices(terms_, {.split_k = count, .grain = grain}).front().size);
    }
    for (Index length = 1; length < terms_; length *= 2) {
      if (length * 64 >= terms_) lengths_.insert(length);
    }
    std::set<Index> ends{0, terms_};
    for (const Index length : lengths_) {
      for (Index end = length; end < terms_; end += length) ends.insert(end);
    }
    ends_.assign(ends.begin(), ends.end());
    const Reference reference = suspect.problem.reference(suspect.role.name, suspect.assumed);
    sums_ = reference.running_sums(region, ends_);
    addend_ = reference.tile(region).value;
    std::ranges::transform(addend_, sums_.back(), addend_.begin(), std::minus{});
  }

  // The one with the fewest slices.
  [[nodiscard]] std::optional<Slicing> find() const {
    for (const Index length : lengths_ | std::views::reverse) {
      for (const auto& [slices, total] : {std::pair{true, false}, {false, true}, {true, true}}) {
        for (const bool separate_addend : {false, true}) {
          if (const Slicing slicing{length, slices, total, separate_addend}; matches(slicing))
            return slicing;
        }
      }
    }
    return std::nullopt;
  }

 private:
  [[nodiscard]] double rounded(double value) const {
    return round_to(static_cast<float>(value), dtype_);
  }

  [[nodiscard]] double replayed(const Slicing& slicing, std::size_t element) const {
    const auto sum_to = [&](Index end) {
      return sums_[std::ranges::lower_bound(ends_, end) - ends_.begin()][element];
    };
    double total = 0;
    for (Index begin = 0; begin < terms_; begin += slicing.length) {
      const double part = sum_to(std::min(begin + slicing.length, terms_)) - sum_to(begin);
      total = (slicing.rounds_total ? rounded(total) : total) +
              (slicing.rounds_slices ? rounded(part) : part);
    }
    return rounded((slicing.separate_addend ? rounded(total) : total) + addend_[element]);
  }

  [[nodiscard]] bool matches(const Slicing& slicing) const {
    std::size_t misses = 0;
    for (std::size_t i = 0; i < actual_.size() && kOneMissIn * misses <= actual_.size(); ++i)
      misses += replayed(slicing, i) == actual_[i] ? 0 : 1;
    return kOneMissIn * misses <= actual_.size();
  }

  Index terms_;
  DType dtype_;
  std::vector<double> actual_;
  std::set<Index> lengths_;
  std::vector<Index> ends_;
  RunningSums sums_;
  std::vector<double> addend_;
};

// How the worst shard's sums were sliced. It takes enough different values to rule out chance.
std::optional<Slicing> replayed_slicing(const Suspect& suspect) {
  const Region region = suspect.window(256);
  if (!suspect.reference.running_sums || suspect.split.summed ||
      !is_16_bit(suspect.lenient.partial))
    return std::nullopt;
  const auto values = suspect.values_in(region);
  if (std::ssize(std::set(values.begin(), values.end())) < kFewestToReplay) return std::nullopt;
  return SliceReplay(suspect, region, suspect.lenient.partial).find();
}

Finding replayed_finding(const Suspect& suspect, const Slicing& slicing) {
  const Index slices = ceil_div(suspect.reference.length, slicing.length);
  const Index roundings = (slicing.rounds_slices ? slices : 0) +
                          (slicing.rounds_total ? slices - 1 : 1) +
                          (slicing.rounds_total && !slicing.rounds_slices ? 1 : 0);
  return {Cause::narrow_partials,
          fmt::format(
              "it matches a sum in {} slices whose partial sums are kept in {}: {} roundings in "
              "place of 1",
              slices, name_of(suspect.lenient.partial), roundings),
          {{"slices", static_cast<double>(slices)}, {"roundings", static_cast<double>(roundings)}}};
}

Finding estimated_finding(const Suspect& suspect, double shown) {
  const double roundings = std::max(2.0, std::round(shown));
  return {Cause::narrow_partials,
          fmt::format("its error is that of about {:g} roundings to {}, as when split-K or "
                      "micro-batches keep their partial sums in it",
                      roundings, name_of(suspect.lenient.partial)),
          {{"roundings", roundings}}};
}

// The mean of (error / (unit * partial sum))^2, without the worst twentieth.
std::optional<double> bulk_of_errors(const Suspect& suspect, const Reference& reference,
                                     const Region& region, DType dtype) {
  Terms terms = reference.tile(region);
  const auto actual = suspect.values_in(region);
  std::vector<double> nearest = terms.value;
  round_all(suspect.strict.result, nearest.data(), region.size());
  std::vector<double> errors;
  std::vector<double> values;
  for (Index i = 0; i < region.size(); ++i) {
    const double size = terms.sum_size(i);
    if (!(size > 0) || !std::isfinite(size + actual[i])) continue;
    errors.push_back((actual[i] - nearest[i]) / size);
    values.push_back(terms.value[i] / size);
  }
  const Index n = std::ssize(errors);
  if (n < kFewestToEstimate) return std::nullopt;
  // Equal values err alike, and that is no factor.
  const bool varied = std::ssize(std::set(actual.begin(), actual.end())) >= kFewestToSearch;
  const double slope =
      varied ? dot(errors.data(), values.data(), n) / dot(values.data(), values.data(), n) : 0;
  for (Index i = 0; i < n; ++i)
    errors[i] = square((errors[i] - (slope * values[i])) / unit_roundoff(dtype));
  std::ranges::sort(errors);
  return sum_of(errors.data(), n - (n / 20)) / static_cast<double>(n);
}

}  // namespace

std::vector<std::optional<double>> roundings_shown(const Suspect& suspect, DType dtype) {
  // One rounding errs by 0.42 u rms, and a partial sum's square is about half of the model's P. The
  // worst twentieth of the errors holds three tenths of their squares.
  constexpr double kOneRounding = 0.18 * 0.5 * 0.7;
  if (suspect.reference.length == 0) return {};
  const Reference reference = suspect.problem.reference(suspect.role.name, suspect.assumed);
  const auto& ranges = suspect.shards.ranges;
  const std::size_t count = std::max<std::size_t>(ranges.size(), 1);
  const auto size_of = [&](std::size_t shard) { return ranges.empty() ? 0 : ranges[shard].size; };
  std::map<Index, std::optional<double>> least;
  for (std::size_t shard = 0; shard < count; ++shard) {
    const auto bulk =
        bulk_of_errors(suspect, reference, suspect.window_of_shard(shard, 4096), dtype);
    auto& shown = least[size_of(shard)];
    if (bulk) shown = std::min(shown.value_or(HUGE_VAL), *bulk / kOneRounding);
  }
  std::vector<std::optional<double>> shown(count);
  for (std::size_t shard = 0; shard < count; ++shard) shown[shard] = least.at(size_of(shard));
  return shown;
}

std::optional<Diagnosis> replayed_slices(const Suspect& suspect) {
  const auto slicing = replayed_slicing(suspect);
  if (!slicing) return std::nullopt;
  const Index slices = ceil_div(suspect.reference.length, slicing->length);
  if (slices == 1 || slices > suspect.most_slices) return std::nullopt;
  Arithmetic arithmetic = suspect.lenient;
  arithmetic.operand_unit = 0;
  arithmetic.roundings = suspect.strict.roundings + (slicing->rounds_total ? slices : 1);
  return explained(
      suspect.fits_either_way(suspect.whole(suspect.problem), suspect.assumed, arithmetic),
      replayed_finding(suspect, *slicing));
}

std::optional<Diagnosis> narrow_slices(const Suspect& suspect) {
  // Rounding more often adds noise. It does not explain a slope alone.
  if (suspect.failed.sigmas_pass() || suspect.lenient.roundings == suspect.strict.roundings)
    return std::nullopt;
  Arithmetic arithmetic = suspect.lenient;
  arithmetic.operand_unit = 0;
  const PartsUnder whole = suspect.whole(suspect.problem);
  const auto widest = suspect.fits_either_way(whole, suspect.assumed, arithmetic);
  if (!widest || !looks_like_rounding(suspect, *widest)) return std::nullopt;

  const double rms =
      suspect.score_of(suspect.problem.reference(suspect.role.name, suspect.assumed), arithmetic)
          .dense_rms;
  if (rms > kMostRmsOfSlices + ((widest->rms_limit - kRmsLimit) / 2 / std::sqrt(widest->density)))
    return std::nullopt;

  // Each shard is allowed twice the roundings that it shows beyond those across the ranks.
  const auto shown = roundings_shown(suspect, arithmetic.partial);
  const double across_ranks =
      suspect.split.summed ? static_cast<double>(suspect.strict.roundings) : 0;
  const auto most = static_cast<double>(suspect.most_slices);
  const auto allow_for = [&](double roundings) {
    arithmetic.roundings =
        suspect.strict.roundings +
        static_cast<Index>(std::clamp(2 * (roundings - across_ranks), 0.0, most));
    return arithmetic;
  };
  double greatest = 0;
  for (const auto& roundings : shown)
    greatest = std::max(greatest, roundings.value_or(most + across_ranks));
  for (std::size_t shard = 0; shard < suspect.shards.ranges.size(); ++shard) {
    const auto own = [&](const Assumptions& assumptions) {
      return Parts{
          suspect.part_of_shard(shard, suspect.problem.reference(suspect.role.name, assumptions))};
    };
    const double roundings = shown[shard].value_or(greatest);
    if (roundings < greatest &&
        !suspect.fits_either_way(own, suspect.assumed, allow_for(roundings)))
      return std::nullopt;
  }
  const Arithmetic granted = allow_for(greatest);
  return allowed(suspect.fits_either_way(whole, suspect.assumed, granted),
                 estimated_finding(suspect, greatest));
}

std::optional<Diagnosis> passing_narrow_partials(const Suspect& suspect) {
  // fp8's terms are added in 14 bits, which is no slicing.
  if (suspect.split.summed || suspect.fp8_operands || !is_16_bit(suspect.strict.result) ||
      suspect.held.is(Placement::Kind::partial))
    return std::nullopt;
  if (const auto slicing = replayed_slicing(suspect)) {
    return slicing->length == suspect.reference.length
               ? std::nullopt
               : explained(suspect.failed, replayed_finding(suspect, *slicing));
  }
  double shown = 0;
  for (const auto& roundings : roundings_shown(suspect, suspect.strict.result))
    shown = std::max(shown, roundings.value_or(0));
  // What tensor cores lose in a long sum, in the same measure.
  const double truncated = square(static_cast<double>(suspect.reference.length) * kFp32Unit /
                                  unit_roundoff(suspect.strict.result));

  const double least =
      (suspect.reference.has_addend ? kRoundingsWithAddend : kRoundingsOfOneSum) + truncated;
  return shown > least ? allowed(suspect.failed, estimated_finding(suspect, shown)) : std::nullopt;
}

}  // namespace shardiff
