#include "one_tensor.hpp"

#include <cmath>

#include "../difference_map.hpp"
#include "../differences.hpp"
#include "../location.hpp"
#include "conversion.hpp"
#include "shardiff/diff/gap.hpp"
#include "shardiff/judge/few_roundings.hpp"
#include "shardiff/judge/hypothesis_tools.hpp"
#include "shardiff/judge/shard_match.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/error.hpp"
#include "shardiff/numeric/hash.hpp"

namespace shardiff {
namespace {

Tensor opening(const Tensor& tensor) { return first_elements(tensor, 65536); }

std::optional<Finding> scale_between(const Tensor& expected, const Tensor& actual, Index ranks,
                                     DType dtype) {
  // The first elements rule out most tensors without a pass over the rest.
  const double first_factor = measure_gap(opening(expected), opening(actual)).factor;
  const auto fits = [&](const Tensor& e, const Tensor& a, double factor) {
    return within_few_roundings(scaled(e, static_cast<float>(factor), DType::fp32), a,
                                coarser(dtype, DType::fp32));
  };
  if (std::abs(first_factor - 1) < unit_roundoff(dtype) ||
      !fits(opening(expected), opening(actual), first_factor))
    return std::nullopt;
  const double fitted = measure_gap(expected, actual).factor;
  const auto usual = counting_factor(fitted, ranks, 2 * unit_roundoff(coarser(dtype, DType::fp32)));
  const double factor = usual ? usual->first : fitted;
  if (std::abs(factor) < kZeroFactor || (!usual && expected.size() < kFewestToFit) ||
      fits(expected, actual, 1) || !fits(expected, actual, factor))
    return std::nullopt;
  return Finding{Cause::wrong_scale,
                 fmt::format("it is the expected tensor times {}",
                             usual ? usual->second : fmt::format("{:.7g}", factor)),
                 {{"factor", factor}}};
}

std::optional<Finding> cause_without_operands(const Tensor& expected, const Joined& held,
                                              Index ranks) {
  if (!is_float(expected.dtype()) || !is_float(held.tensor().dtype())) return std::nullopt;
  const DType dtype = coarser(expected.dtype(), held.tensor().dtype());
  const auto close = [&](const Tensor& e, const Tensor& a) {
    return within_few_roundings(e, a, dtype);
  };
  if (!held.replicas_agree()) {
    const auto terms = held.held_tensors();
    if (!held.is(Placement::Kind::replicate) || !close(expected, summed(terms, DType::fp64)))
      return std::nullopt;
    return Finding{Cause::missing_reduction,
                   fmt::format("the {} ranks hold partial sums that add up to the expected tensor. "
                               "If they should, give --layout NAME=partial",
                               terms.size())};
  }
  if (auto scale = scale_between(expected, held.tensor(), ranks, dtype)) return scale;
  // One file may hold shards that were gathered, from an unknown number of ranks.
  const bool plainly_wrong = !close(opening(expected), opening(held.tensor())) ||
                             expected.size() <= Index{1} << 22 || ranks > 1;
  const auto match =
      plainly_wrong ? match_shards(expected, held, ranks > 1 ? ranks : 24, close) : std::nullopt;
  return match ? std::optional(finding_of(*match)) : std::nullopt;
}

// The elements beyond the tolerance, or if there are none, those with other bits.
Location locate_difference(const Tensor& expected, const Joined& held, const Difference& found) {
  // Scattered rows of an embedding would reveal the tokens that it was trained on, so a report
  // only counts them.
  constexpr Index kSmallestVocabulary = 8192;
  constexpr std::size_t kMostRunsNamed = 4;
  const bool is_beyond = found.mismatched > 0;
  const auto outliers_in = [&](const Tensor& own, const Tensor& other) {
    auto [rows, cols] =
        differing_lines(own, other, is_beyond ? std::optional(found.tolerance) : std::nullopt);
    return Outliers{is_beyond ? found.mismatched : found.different, std::move(rows),
                    std::move(cols)};
  };
  Outliers outliers;
  // If the opening of one long row is scattered already, the rest would add nothing.
  if (expected.rows() == 1 && !held.is(Placement::Kind::shard) && !held.is(Placement::Kind::flat)) {
    outliers = outliers_in(opening(expected), opening(held.tensor()));
    if (locate(outliers, held, 0, expected.shape()).cols.size() <= kMostRunsNamed) outliers = {};
  }
  if (outliers.cols.empty()) outliers = outliers_in(expected, held.tensor());
  Location location = locate(outliers, held, 0, expected.shape());
  if (expected.rows() == 1 && location.cols.size() > kMostRunsNamed)
    location.text = counted(outliers.count, "scattered element");
  for (const auto& [runs, extent] :
       {std::pair{&location.rows, expected.rows()}, {&location.cols, expected.cols()}}) {
    if (extent >= kSmallestVocabulary && runs->size() > kMostRunsNamed) runs->clear();
  }
  return location;
}

}  // namespace

ComparedTensor compare_tensor(const std::string& name, const Tensor& expected,
                              std::vector<Chunk> pieces, Index ranks, const CompareOptions& options,
                              const std::function<std::optional<Finding>()>& if_misplaced,
                              std::vector<Finding>& causes) {
  ComparedTensor result{{.name = name,
                         .dtype = expected.dtype(),
                         .sharded_dtype = pieces.front().tensor.dtype(),
                         .shape = expected.shape()},
                        Closeness::different,
                        ""};
  TensorJudgement& tensor = result.tensor;
  const auto layout = layout_for(options.layouts, name);
  if (ranks == 1 && !layout && pieces.front().tensor.shape() != expected.shape()) {
    result.problem =
        fmt::format("its shape is {}, not {}", shape_text(pieces.front().tensor.shape()),
                    shape_text(expected.shape()));
    if (const auto finding = reshaping_cause(expected, pieces.front().tensor))
      causes.push_back(finding->found_in("actual", name));
    return result;
  }
  std::optional<Joined> held;
  try {
    held = join(name, expected.shape(), std::move(pieces), layout);
  } catch (const InputError& error) {
    if (layout) throw;
    result.problem = error.what();
    return result;
  }
  Tolerance tolerance = tolerance_in_force(options.judge, tensor.dtype, tensor.sharded_dtype);
  tolerance.equal_nan = options.equal_nan;
  tensor.layout = layout_text(held->layout);
  tensor.difference = furthest_difference(expected, *held, tolerance);
  // The hash stays the first rank's, which is what replay and diff line up.
  if (!held->replicas_agree()) tensor.difference.actual_hash = hash_of(held->tensor());
  if (held->replicas_agree() && tensor.difference.different == 0 &&
      tensor.dtype == tensor.sharded_dtype) {
    result.verdict = Closeness::identical;
    return result;
  }
  if (tensor.difference.different > 0 && expected.size() > 1)
    tensor.map = map_difference(expected, *held);
  const bool matches = held->replicas_agree() && tensor.difference.mismatched == 0;
  if (matches && !options.bitwise) result.verdict = Closeness::close;
  const bool may_be_converted = held->replicas_agree() && tensor.difference.different > 0;
  if (may_be_converted && result.verdict == Closeness::different && expected.size() > 1)
    result.location = locate_difference(expected, *held, tensor.difference);
  auto finding = may_be_converted ? cast_cause(expected, held->tensor()) : std::nullopt;
  if (!finding && may_be_converted && !matches) finding = if_misplaced();
  const auto reordering = !finding && may_be_converted && !matches
                              ? reordering_of(expected, held->tensor())
                              : std::nullopt;
  if (!finding && !matches && !(reordering && reordering->is_particular && ranks == 1))
    finding = cause_without_operands(expected, *held, ranks);
  if (!finding && reordering) finding = reordering->finding;
  if (!finding && !held->replicas_agree()) finding = disagreeing_replicas(*held);
  if (finding) causes.push_back(finding->found_in("actual", name));
  return result;
}

}  // namespace shardiff
