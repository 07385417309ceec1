#include "shardiff/judge/compare.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "difference_map.hpp"
#include "differences.hpp"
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

ComparedTensor compare_tensor(const std::string& name, const Tensor& expected,
                              std::vector<Chunk> pieces, Index ranks, const CompareOptions& options,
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
  auto finding = matches ? std::nullopt : cause_without_operands(expected, *held, ranks);
  if (!finding && !held->replicas_agree()) finding = disagreeing_replicas(*held);
  if (finding) causes.push_back(finding->found_in("actual", name));
  return result;
}

// Notes pairs of tensors that have something in common on one side only.
void note_pairs(const std::map<std::string, std::string>& here,
                const std::map<std::string, std::string>& there, std::string_view what,
                std::string_view side, Strings& notes) {
  constexpr std::size_t kMostNotes = 8;
  std::map<std::string, std::string> first_with;
  for (const auto& [name, key] : here) {
    const auto [first, is_new] = first_with.try_emplace(key, name);
    const auto a = there.find(first->second);
    const auto b = there.find(name);
    if (is_new || a == there.end() || b == there.end() || a->second == b->second ||
        notes.size() >= kMostNotes)
      continue;
    notes.push_back(
        fmt::format("'{}' and '{}' {} on the {} side only.", first->second, name, what, side));
  }
}

void note_aliases(const TensorFile& expected, const TensorFile& actual, Comparison& comparison) {
  std::array<std::map<std::string, std::string>, 2> hashes;
  std::array<std::map<std::string, std::string>, 2> storage;
  for (const auto& [tensor, verdict, problem] : comparison.tensors) {
    if (tensor.difference.elements < 2) continue;
    hashes[0][tensor.name] = tensor.difference.expected_hash;
    hashes[1][tensor.name] = tensor.difference.actual_hash;
    for (std::size_t side = 0; side < 2; ++side) {
      const auto& places = (side == 0 ? expected : actual).storage;
      storage[side][tensor.name] =
          places.contains(tensor.name) ? places.at(tensor.name) : "own " + tensor.name;
    }
  }
  for (std::size_t side = 0; side < 2; ++side) {
    const char* name = side == 0 ? "expected" : "actual";
    note_pairs(hashes[side], hashes[1 - side], "are bit-identical", name, comparison.notes);
    note_pairs(storage[side], storage[1 - side], "share storage", name, comparison.notes);
  }
}

bool holds_one_tensor(const TensorFile& file) {
  return file.tensors.size() == 1 && file.unsupported.empty();
}

std::string some_names(const TensorFile& file) {
  Strings names;
  for (const auto& [name, tensor] : file.tensors) names.push_back(name);
  return names.empty() ? "none (of a model, save its state_dict())" : listed(names, 3);
}

}  // namespace

Comparison compare_files(const TensorFile& expected, const std::vector<TensorFile>& actual,
                         const CompareOptions& options) {
  const auto wanted = [&](const std::string& name) { return is_selected(options.only, name); };
  const bool lone = holds_one_tensor(expected) && std::ranges::all_of(actual, holds_one_tensor);
  std::vector<TensorMap> ranks;
  std::set<std::string> unmatched;
  for (const auto& file : actual) {
    ranks.push_back(lone
                        ? TensorMap{{expected.tensors.begin()->first, file.tensors.begin()->second}}
                        : file.tensors);
    for (const auto& [name, tensor] : ranks.back()) {
      if (wanted(name) && !expected.tensors.contains(name)) unmatched.insert(name);
    }
  }
  Comparison comparison{.only_actual = {unmatched.begin(), unmatched.end()}};
  for (const auto& [name, tensor] : expected.tensors) {
    if (!wanted(name)) continue;
    auto pieces = chunks_of(ranks, name);
    if (pieces.empty()) {
      comparison.only_expected.push_back(name);
      continue;
    }
    comparison.tensors.push_back(compare_tensor(name, tensor, std::move(pieces), std::ssize(ranks),
                                                options, comparison.causes));
    comparison.verdict = std::max(comparison.verdict, comparison.tensors.back().verdict);
  }
  if (comparison.tensors.empty()) {
    throw InputError("no tensor is on both sides{}: the expected file has {}, and the actual {}",
                     options.only.empty() ? "" : " and matches --only", some_names(expected),
                     some_names(actual.front()));
  }
  if (!comparison.only_expected.empty() || !comparison.only_actual.empty())
    comparison.verdict = Closeness::different;
  note_aliases(expected, actual.front(), comparison);
  for (const auto& [tensor, verdict, problem] : comparison.tensors) {
    if (verdict != Closeness::identical || tensor.difference.mismatched == 0) continue;
    comparison.notes.push_back(
        fmt::format("'{}' holds NaN on both sides, which assert_close rejects without equal_nan.",
                    tensor.name));
    break;
  }
  return comparison;
}

}  // namespace shardiff
