#include "shardiff/diff/difference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

#include "shardiff/numeric/hash.hpp"
#include "shardiff/numeric/parallel.hpp"
#include "shardiff/numeric/rounding.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

constexpr Index kDiffBlock = 1024;

// Stored elements of both tensors, starting at element `first`.
struct StoredPair {
  DType expected_dtype;
  DType actual_dtype;
  const std::byte* expected;
  const std::byte* actual;
  Index first;
  Index count;

  [[nodiscard]] StoredPair part(Index offset, Index length) const {
    return {expected_dtype,
            actual_dtype,
            expected + (offset * bytes_of(expected_dtype)),
            actual + (offset * bytes_of(actual_dtype)),
            first + offset,
            std::min(length, count - offset)};
  }
  [[nodiscard]] bool same_bytes() const {
    return expected_dtype == actual_dtype &&
           std::memcmp(expected, actual,
                       static_cast<std::size_t>(count * bytes_of(actual_dtype))) == 0;
  }
};

// ---- The plain path ----

// PyTorch has no fp8 arithmetic, so fp8 and integer differences are taken exactly.
long double rounded_in(DType dtype, long double value) {
  if (!is_float(dtype) || is_fp8(dtype)) return value;
  return dtype == DType::fp64 ? static_cast<double>(value)
                              : round_to(static_cast<float>(value), dtype);
}

long double element_in(DType common, DType dtype, const std::byte* stored) {
  if (!is_float(dtype)) return rounded_in(common, exact_integer(dtype, stored));
  double value = 0;
  widen(dtype, stored, 1, &value);
  return value;
}

// How many values of the type lie between zero and this one, with its sign.
long double ordinal(DType dtype, long double value) {
  if (!is_float(dtype)) return value;
  std::uint64_t code = 0;
  const auto size = static_cast<float>(std::abs(value));
  if (dtype == DType::fp64) {
    code = same_bits<std::uint64_t>(static_cast<double>(std::abs(value)));
  } else {
    narrow(dtype, &size, 1, reinterpret_cast<std::byte*>(&code));
  }
  return std::copysign(static_cast<long double>(code), value);
}

// One IEEE operation in the type's own arithmetic, without a second rounding from long double.
template <class Operation>
long double computed_in(DType dtype, long double a, long double b, Operation operation) {
  if (!is_float(dtype)) return operation(a, b);
  if (dtype == DType::fp64) return operation(static_cast<double>(a), static_cast<double>(b));
  return rounded_in(dtype, operation(static_cast<float>(a), static_cast<float>(b)));
}

void compare_element(const StoredPair& one, Difference& out) {
  const DType dtype = promote(one.expected_dtype, one.actual_dtype);
  const long double e = element_in(dtype, one.expected_dtype, one.expected);
  const long double a = element_in(dtype, one.actual_dtype, one.actual);
  const bool both_nan = std::isnan(a) && std::isnan(e);
  const bool same_value = both_nan || (a == e && std::signbit(a) == std::signbit(e));
  if (one.expected_dtype == one.actual_dtype ? !one.same_bytes() : !same_value) {
    if (out.different++ == 0) out.first_at = one.first;
    const bool floats = is_float(dtype);
    out.max_abs.offer(
        static_cast<double>(std::abs(
            computed_in(floats && dtype != DType::fp64 ? DType::fp32 : dtype, a, e, std::minus{}))),
        one.first);
    if (!std::isnan(a) && !std::isnan(e)) {
      const auto ulps = static_cast<std::uint64_t>(
          std::min(std::abs(ordinal(dtype, a) - ordinal(dtype, e)), 0x1p64L - 1));
      out.max_ulps = std::max(out.max_ulps, ulps);
      ++out.ulp_histogram[std::bit_width(std::max<std::uint64_t>(ulps, 1) - 1)];
    }
  }
  if (a == e || (both_nan && out.tolerance.equal_nan)) return;
  const long double distance = std::abs(computed_in(dtype, a, e, std::minus{}));
  const long double allowed = computed_in(
      dtype, rounded_in(dtype, out.tolerance.atol),
      std::abs(computed_in(dtype, out.tolerance.rtol, e, std::multiplies{})), std::plus{});
  if (std::isfinite(distance) && distance <= allowed) return;
  ++out.mismatched;
  out.mismatch_abs.offer(static_cast<double>(distance), one.first);
  out.mismatch_rel.offer(
      static_cast<double>(computed_in(dtype, distance, std::abs(e), std::divides{})), one.first);
}

void compare_plainly(const StoredPair& pair, Difference& out) {
  for (Index i = 0; i < pair.count; ++i) compare_element(pair.part(i, 1), out);
}

// ---- The fast path: finite values that promote to fp32, fp16 or bf16 ----

struct Fp32 {
  static std::uint32_t encode(float value) { return same_bits<std::uint32_t>(value); }
  static float round(float value) { return value; }
};

// `values` is negative where an element does not count.
void offer_block(const float* values, const StoredPair& pair, Greatest& greatest) {
  std::int32_t most = -1;
  for (Index i = 0; i < pair.count; ++i) most = std::max(most, same_bits<std::int32_t>(values[i]));
  if (most < 0 || !greatest.beaten_by(same_bits<float>(most))) return;
  const float* found = std::find(values, values + pair.count, same_bits<float>(most));
  greatest.offer(*found, pair.first + (found - values));
}

template <class Codec>
void count_bit_differences(const float* e, const float* a, const StoredPair& pair,
                           Difference& out) {
  std::array<std::uint32_t, kDiffBlock> ulps;
  std::array<float, kDiffBlock> distances;
  std::int32_t different = 0;
  std::uint32_t most_ulps = 0;
  for (Index i = 0; i < pair.count; ++i) {
    const auto bits_e = same_bits<std::int32_t>(e[i]);
    const auto bits_a = same_bits<std::int32_t>(a[i]);
    const std::uint32_t code_e = Codec::encode(std::abs(e[i]));
    const std::uint32_t code_a = Codec::encode(std::abs(a[i]));
    const std::uint32_t apart = std::max(code_e, code_a) - std::min(code_e, code_a);
    ulps[i] = (bits_e ^ bits_a) < 0 ? code_e + code_a : apart;
    most_ulps = std::max(most_ulps, ulps[i]);
    const float distance = std::abs(a[i] - e[i]);
    distances[i] = bits_e != bits_a ? distance : -1.0F;
    different += bits_e != bits_a ? 1 : 0;
  }
  if (out.different == 0 && different > 0) {
    out.first_at = pair.first + (std::ranges::find_if(distances, [](float d) { return d >= 0; }) -
                                 distances.begin());
  }
  out.different += different;
  out.max_ulps = std::max<std::uint64_t>(out.max_ulps, most_ulps);
  offer_block(distances.data(), pair, out.max_abs);
  for (std::size_t bucket = 0; different > 0; ++bucket) {
    const std::uint32_t top = bucket < 32 ? 1U << bucket : ~0U;
    std::int32_t beyond = 0;
    for (Index i = 0; i < pair.count; ++i) beyond += ulps[i] > top ? 1 : 0;
    out.ulp_histogram[bucket] += different - beyond;
    different = beyond;
  }
}

template <class Codec>
void count_mismatches(const float* e, const float* a, const StoredPair& pair, Difference& out) {
  const auto rtol = static_cast<float>(out.tolerance.rtol);
  const float atol = Codec::round(static_cast<float>(out.tolerance.atol));
  std::array<float, kDiffBlock> distances;
  std::int32_t mismatched = 0;
  for (Index i = 0; i < pair.count; ++i) {
    const float distance = Codec::round(std::abs(a[i] - e[i]));
    const float allowed = Codec::round(atol + Codec::round(std::abs(rtol * e[i])));
    const bool close = distance <= std::min(allowed, std::numeric_limits<float>::max());
    distances[i] = close ? -1.0F : distance;
    mismatched += close ? 0 : 1;
  }
  if (mismatched == 0) return;
  out.mismatched += mismatched;
  offer_block(distances.data(), pair, out.mismatch_abs);
  for (Index i = 0; i < pair.count; ++i) {
    const float relative = Codec::round(distances[i] / std::abs(e[i]));
    distances[i] = distances[i] < 0 ? -1.0F : relative;
  }
  offer_block(distances.data(), pair, out.mismatch_rel);
}

template <class Codec>
void compare_block(const StoredPair& pair, Difference& out) {
  std::array<float, kDiffBlock> e;
  std::array<float, kDiffBlock> a;
  widen(pair.expected_dtype, pair.expected, pair.count, e.data());
  const bool finite = std::isfinite(largest_magnitude(e.data(), pair.count));
  if (finite && pair.same_bytes()) return;
  widen(pair.actual_dtype, pair.actual, pair.count, a.data());
  if (!finite || !std::isfinite(largest_magnitude(a.data(), pair.count))) {
    compare_plainly(pair, out);
    return;
  }
  count_bit_differences<Codec>(e.data(), a.data(), pair, out);
  count_mismatches<Codec>(e.data(), a.data(), pair, out);
}

bool holds_nan(const StoredPair& pair) {
  if (!is_float(pair.expected_dtype)) return false;
  std::array<double, kDiffBlock> values;
  widen(pair.expected_dtype, pair.expected, pair.count, values.data());
  return std::isnan(largest_magnitude(values.data(), pair.count));
}

SHARDIFF_VECTORISED void compare_run(const StoredPair& run, Difference& out) {
  const bool floats = is_float(run.expected_dtype) && is_float(run.actual_dtype);
  const DType dtype = floats ? promote(run.expected_dtype, run.actual_dtype) : DType::int64;
  for (Index offset = 0; offset < run.count; offset += kDiffBlock) {
    const StoredPair block = run.part(offset, kDiffBlock);
    if (dtype == DType::fp32) {
      compare_block<Fp32>(block, out);
    } else if (dtype == DType::bf16) {
      compare_block<Bf16>(block, out);
    } else if (dtype == DType::fp16) {
      compare_block<Fp16>(block, out);
    } else if (!block.same_bytes() || holds_nan(block)) {
      compare_plainly(block, out);
    }
  }
}

void append_difference(Difference& total, const Difference& next) {
  if (total.different == 0) total.first_at = next.first_at;
  total.different += next.different;
  total.mismatched += next.mismatched;
  total.max_ulps = std::max(total.max_ulps, next.max_ulps);
  std::ranges::transform(total.ulp_histogram, next.ulp_histogram, total.ulp_histogram.begin(),
                         std::plus{});
  for (const auto field :
       {&Difference::max_abs, &Difference::mismatch_abs, &Difference::mismatch_rel}) {
    if ((next.*field).at >= 0) (total.*field).offer((next.*field).value, (next.*field).at);
  }
}

Difference compare_in_runs(const Tensor& expected, const Tensor& actual, Tolerance tolerance,
                           void (*compare)(const StoredPair&, Difference&)) {
  Difference none;
  none.elements = expected.size();
  none.tolerance = tolerance;
  Difference total = none;
  const Index runs = ceil_div(expected.size(), kHashRun);
  std::vector<std::uint64_t> expected_hashes(runs);
  std::vector<std::uint64_t> actual_hashes(runs);
  constexpr Index kWave = 512;  // bounds the memory for partial results
  for (Index first = 0; first < runs; first += kWave) {
    std::vector<Difference> parts(std::min(kWave, runs - first), none);
    parallel_for(std::ssize(parts), [&](Index i) {
      const Index begin = (first + i) * kHashRun;
      const Index count = std::min(kHashRun, expected.size() - begin);
      std::vector<std::byte> scratch_e;
      std::vector<std::byte> scratch_a;
      const StoredPair run{expected.dtype(),
                           actual.dtype(),
                           expected.bytes(begin, count, scratch_e),
                           actual.bytes(begin, count, scratch_a),
                           begin,
                           count};
      compare(run, parts[i]);
      expected_hashes[first + i] = hash_bytes(run.expected, count * bytes_of(expected.dtype()));
      const bool same = parts[i].different == 0 && expected.dtype() == actual.dtype();
      actual_hashes[first + i] = same ? expected_hashes[first + i]
                                      : hash_bytes(run.actual, count * bytes_of(actual.dtype()));
    });
    for (const auto& part : parts) append_difference(total, part);
  }
  total.expected_hash = combine_run_hashes(expected_hashes);
  total.actual_hash = combine_run_hashes(actual_hashes);
  return total;
}

// Halves a run down to blocks in one row, and passes over those whose lines are marked already.
class LineMarker {
 public:
  LineMarker(const Tensor& like, std::optional<Tolerance> tolerance)
      : rows_(like.rows()), cols_(like.cols()), tolerance_(tolerance) {}

  void mark(const StoredPair& run) {
    const Index width = std::ssize(cols_);
    const Index row = run.first / width;
    const Index col = run.first % width;
    if (col + run.count > width) {
      if (run.count > kDiffBlock || count_in(run) > 0) {
        const Index cut = std::max((col + run.count) / 2 / width * width, width) - col;
        mark(run.part(0, cut));
        mark(run.part(cut, run.count));
      }
      return;
    }
    const auto cols = std::span(cols_).subspan(col, run.count);
    if (rows_[row] != 0 && std::memchr(cols.data(), 0, cols.size()) == nullptr) return;
    if (run.count > kDiffBlock) {
      mark(run.part(0, run.count / 2));
      mark(run.part(run.count / 2, run.count));
    } else if (count_in(run) > 0) {
      rows_[row] = 1;
      mark_each(run, cols);
    }
  }

  [[nodiscard]] DifferingLines lines() const {
    return {{rows_.begin(), rows_.end()}, {cols_.begin(), cols_.end()}};
  }

 private:
  // Most elements are far from the limit. Only the rest need assert_close's own arithmetic.
  void mark_each(const StoredPair& run, std::span<char> cols) const {
    const bool floats = is_float(run.expected_dtype) && is_float(run.actual_dtype);
    std::array<double, kDiffBlock> e{};
    std::array<double, kDiffBlock> a{};
    if (floats) widen(run.expected_dtype, run.expected, run.count, e.data());
    if (floats) widen(run.actual_dtype, run.actual, run.count, a.data());
    const Tolerance limit = tolerance_.value_or(Tolerance{});
    for (Index i = 0; i < run.count; ++i) {
      if (cols[i] != 0 || (!floats && run.part(i, 1).same_bytes())) continue;
      const double distance = std::abs(a[i] - e[i]);
      const double allowed = limit.atol + (limit.rtol * std::abs(e[i]));
      const bool is_equal = distance == 0 && std::signbit(a[i]) == std::signbit(e[i]);
      if (floats && (is_equal || distance < 0.9 * allowed)) continue;
      cols[i] = (floats && distance > 1.1 * allowed) || count_in(run.part(i, 1)) > 0 ? 1 : 0;
    }
  }

  [[nodiscard]] Index count_in(const StoredPair& run) const {
    Difference found;
    found.tolerance = tolerance_.value_or(Tolerance{});
    compare_run(run, found);
    return tolerance_ ? found.mismatched : found.different;
  }

  std::vector<char> rows_;
  std::vector<char> cols_;
  std::optional<Tolerance> tolerance_;
};

Tolerance tolerance_for(DType dtype) {
  switch (dtype) {
    case DType::fp16:
      return {1e-3, 1e-5};
    case DType::bf16:
      return {1.6e-2, 1e-5};
    case DType::fp32:
      return {1.3e-6, 1e-5};
    case DType::fp64:
      return {1e-7, 1e-7};
    default:
      return {};
  }
}

}  // namespace

Tolerance default_tolerance(DType a, DType b) {
  return {std::max(tolerance_for(a).rtol, tolerance_for(b).rtol),
          std::max(tolerance_for(a).atol, tolerance_for(b).atol)};
}

bool Greatest::beaten_by(double candidate) const {
  return at < 0 || candidate > value || (std::isnan(candidate) && !std::isnan(value));
}

void Greatest::offer(double candidate, Index where) {
  if (beaten_by(candidate)) *this = {candidate, where};
}

Difference difference(const Tensor& expected, const Tensor& actual, Tolerance tolerance) {
  return compare_in_runs(expected, actual, tolerance, compare_run);
}

Difference plain_difference(const Tensor& expected, const Tensor& actual, Tolerance tolerance) {
  return compare_in_runs(expected, actual, tolerance, compare_plainly);
}

DifferingLines differing_lines(const Tensor& expected, const Tensor& actual,
                               std::optional<Tolerance> tolerance) {
  LineMarker marker(expected, tolerance);
  std::array<std::vector<std::byte>, 2> scratch;
  for (Index begin = 0; begin < expected.size(); begin += kGrain) {
    const Index count = std::min(kGrain, expected.size() - begin);
    marker.mark({expected.dtype(), actual.dtype(), expected.bytes(begin, count, scratch[0]),
                 actual.bytes(begin, count, scratch[1]), begin, count});
  }
  return marker.lines();
}

Difference furthest_difference(const Tensor& expected, const Joined& actual, Tolerance tolerance) {
  std::vector<Difference> all;
  all.reserve(actual.copies.size());
  for (const auto& copy : actual.copies)
    all.push_back(difference(expected, copy.tensor, tolerance));
  return std::ranges::max(all, {},
                          [](const Difference& d) { return std::pair(d.mismatched, d.different); });
}

}  // namespace shardiff
