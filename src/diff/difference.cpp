#include "shardiff/diff/difference.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <mutex>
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
  // Two 16-bit numbers are under 2^16 steps apart, and narrow counts go twice as fast.
  using Steps = decltype(Codec::encode(0));
  std::array<Steps, kDiffBlock> ulps;
  std::array<float, kDiffBlock> distances;
  std::int32_t different = 0;
  std::uint32_t most_ulps = 0;
  for (Index i = 0; i < pair.count; ++i) {
    const auto bits_e = same_bits<std::int32_t>(e[i]);
    const auto bits_a = same_bits<std::int32_t>(a[i]);
    const std::uint32_t code_e = Codec::encode(std::abs(e[i]));
    const std::uint32_t code_a = Codec::encode(std::abs(a[i]));
    const std::uint32_t apart = std::max(code_e, code_a) - std::min(code_e, code_a);
    const std::uint32_t steps = (bits_e ^ bits_a) < 0 ? code_e + code_a : apart;
    ulps[i] = static_cast<Steps>(steps);
    most_ulps = std::max(most_ulps, steps);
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
    const auto top = static_cast<Steps>(bucket < 8 * sizeof(Steps) ? 1U << bucket : ~0U);
    Steps beyond = 0;
    for (Index i = 0; i < pair.count; ++i) beyond += ulps[i] > top ? 1 : 0;
    out.ulp_histogram[bucket] += different - static_cast<std::int32_t>(beyond);
    different = static_cast<std::int32_t>(beyond);
  }
}

// assert_close's test, with each step rounded as it is there.
template <class Codec>
class CloseTest {
 public:
  explicit CloseTest(Tolerance tolerance)
      : rtol_(static_cast<float>(tolerance.rtol)),
        atol_(Codec::round(static_cast<float>(tolerance.atol))) {}

  // The distance, or -1 if the two are close.
  [[nodiscard]] float mismatch(float e, float a) const {
    const float distance = Codec::round(std::abs(a - e));
    const float allowed = Codec::round(atol_ + Codec::round(std::abs(rtol_ * e)));
    return distance <= std::min(allowed, std::numeric_limits<float>::max()) ? -1.0F : distance;
  }

 private:
  float rtol_;
  float atol_;
};

template <class Codec>
void count_mismatches(const float* e, const float* a, const StoredPair& pair, Difference& out) {
  const CloseTest<Codec> test(out.tolerance);
  std::array<float, kDiffBlock> distances;
  std::int32_t mismatched = 0;
  for (Index i = 0; i < pair.count; ++i) {
    distances[i] = test.mismatch(e[i], a[i]);
    mismatched += distances[i] < 0 ? 0 : 1;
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

// Gives both sides to `fast`, or calls `plain` if one has NaN or infinity. Equal ones need neither.
template <class Fast, class Plain>
void with_finite_floats(const StoredPair& pair, Fast fast, Plain plain) {
  std::array<float, kDiffBlock> e;
  std::array<float, kDiffBlock> a;
  widen(pair.expected_dtype, pair.expected, pair.count, e.data());
  const bool finite = std::isfinite(largest_magnitude(e.data(), pair.count));
  if (finite && pair.same_bytes()) return;
  widen(pair.actual_dtype, pair.actual, pair.count, a.data());
  if (!finite || !std::isfinite(largest_magnitude(a.data(), pair.count))) return plain();
  fast(e.data(), a.data());
}

template <class Codec>
void compare_block(const StoredPair& pair, Difference& out) {
  with_finite_floats(
      pair,
      [&](const float* e, const float* a) {
        count_bit_differences<Codec>(e, a, pair, out);
        count_mismatches<Codec>(e, a, pair, out);
      },
      [&] { compare_plainly(pair, out); });
}

bool holds_nan(const StoredPair& pair) {
  if (!is_float(pair.expected_dtype)) return false;
  std::array<double, kDiffBlock> values;
  widen(pair.expected_dtype, pair.expected, pair.count, values.data());
  return std::isnan(largest_magnitude(values.data(), pair.count));
}

// Gives each block to `fast` with its codec, or to `plain` unless it is equal anyway.
template <class Fast, class Plain>
void for_each_block(const StoredPair& run, Fast fast, Plain plain) {
  const bool floats = is_float(run.expected_dtype) && is_float(run.actual_dtype);
  const DType dtype = floats ? promote(run.expected_dtype, run.actual_dtype) : DType::int64;
  for (Index offset = 0; offset < run.count; offset += kDiffBlock) {
    const StoredPair block = run.part(offset, kDiffBlock);
    if (dtype == DType::fp32) {
      fast(block, Fp32{});
    } else if (dtype == DType::bf16) {
      fast(block, Bf16{});
    } else if (dtype == DType::fp16) {
      fast(block, Fp16{});
    } else if (!block.same_bytes() || holds_nan(block)) {
      plain(block);
    }
  }
}

SHARDIFF_VECTORISED void compare_run(const StoredPair& run, Difference& out) {
  for_each_block(
      run, [&]<class Codec>(const StoredPair& block, Codec) { compare_block<Codec>(block, out); },
      [&](const StoredPair& block) { compare_plainly(block, out); });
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

using Scratch = std::array<std::vector<std::byte>, 2>;

// It may point into `scratch`.
StoredPair run_of(const Tensor& expected, const Tensor& actual, Range run, Scratch& scratch) {
  return {expected.dtype(),
          actual.dtype(),
          expected.bytes(run.begin, run.size, scratch[0]),
          actual.bytes(run.begin, run.size, scratch[1]),
          run.begin,
          run.size};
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
      Scratch scratch;
      const StoredPair run = run_of(expected, actual, {begin, count}, scratch);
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

// ---- Which elements differ: by the tolerance, or with none by their bits ----

void flag_plainly(const StoredPair& pair, std::optional<Tolerance> tolerance, char* flags) {
  Difference found;
  found.tolerance = tolerance.value_or(Tolerance{});
  const Index& counted = tolerance ? found.mismatched : found.different;
  for (Index i = 0; i < pair.count; ++i) {
    const Index before = counted;
    compare_element(pair.part(i, 1), found);
    flags[i] = counted > before ? 1 : 0;
  }
}

template <class Codec>
void flag_block(const StoredPair& pair, std::optional<Tolerance> tolerance, char* flags) {
  const auto fast = [flags, tolerance, count = pair.count](const float* e, const float* a) {
    if (tolerance) {
      const CloseTest<Codec> test(*tolerance);
      for (Index i = 0; i < count; ++i) flags[i] = test.mismatch(e[i], a[i]) < 0 ? 0 : 1;
    } else {
      for (Index i = 0; i < count; ++i)
        flags[i] = same_bits<std::int32_t>(e[i]) == same_bits<std::int32_t>(a[i]) ? 0 : 1;
    }
  };
  with_finite_floats(pair, fast, [&] { flag_plainly(pair, tolerance, flags); });
}

SHARDIFF_VECTORISED void flag_run(const StoredPair& run, std::optional<Tolerance> tolerance,
                                  char* flags) {
  for_each_block(
      run,
      [&]<class Codec>(const StoredPair& block, Codec) {
        flag_block<Codec>(block, tolerance, flags + (block.first - run.first));
      },
      [&](const StoredPair& block) {
        flag_plainly(block, tolerance, flags + (block.first - run.first));
      });
}

// The rows and columns that have a flagged element. Any thread may add a run's flags.
class LineMarks {
 public:
  explicit LineMarks(const Tensor& like) : rows_(like.rows()), cols_(like.cols()) {}

  void add(Index first, std::span<const char> flags) {
    const Index width = std::ssize(cols_);
    const std::scoped_lock lock(mutex_);
    while (!flags.empty()) {
      const auto own = flags.first(std::min(std::ssize(flags), width - (first % width)));
      if (std::memchr(own.data(), 1, own.size()) != nullptr) {
        rows_[first / width] = 1;
        const auto cols = std::span(cols_).subspan(first % width, own.size());
        std::ranges::transform(own, cols, cols.begin(), std::bit_or<char>{});
      }
      first += std::ssize(own);
      flags = flags.subspan(own.size());
    }
  }

  [[nodiscard]] DifferingLines lines() const {
    return {{rows_.begin(), rows_.end()}, {cols_.begin(), cols_.end()}};
  }

 private:
  std::vector<char> rows_;
  std::vector<char> cols_;
  std::mutex mutex_;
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
  LineMarks marks(expected);
  parallel_runs(expected.size(), kGrain, [&](Index begin, Index count) {
    Scratch scratch;
    const StoredPair run = run_of(expected, actual, {begin, count}, scratch);
    std::vector<char> flags(count);
    flag_run(run, tolerance, flags.data());
    marks.add(begin, flags);
  });
  return marks.lines();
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
