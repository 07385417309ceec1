// The fast form of tensor_core_dot. Products of narrow operands are exact in fp32, so aligning a
// term is one multiplication by a power of two and a truncation. Rows and panels that hold NaN,
// infinity or an exponent that would take these steps out of fp32's range go to the oracle.
#include <algorithm>
#include <array>
#include <cmath>

#include "shardiff/backend/sim/tensor_core.hpp"
#include "shardiff/numeric/parallel.hpp"

namespace shardiff {
namespace {

constexpr Index kPanelCols = 64;
constexpr int kSafeExponent = 36;
constexpr std::int16_t kZeroExponent = -1000;  // zeros take no part in alignment
// Below any non-zero term of safe operands, and high enough that 2^(25 - it) is an fp32 number.
constexpr std::int16_t kLowestAlignment = -100;

template <class T>
using PanelRow = std::array<T, kPanelCols>;

struct Decoded {
  std::vector<float> values;
  std::vector<std::int16_t> exponents;
  bool safe = true;

  explicit Decoded(Index size) : values(size), exponents(size, kZeroExponent) {}

  void set(Index at, const float* source, Index count, DType dtype) {
    const std::uint32_t mask = dtype == DType::tf32 ? ~0x1fffU : ~0U;
    const int least = format_of(dtype).min_exponent;
    int outside = 0;
    for (Index i = 0; i < count; ++i) {
      const std::uint32_t bits = same_bits<std::uint32_t>(source[i]) & mask;
      const int exponent = std::max(static_cast<int>((bits >> 23U) & 0xffU) - 127, least);
      const bool zero = (bits << 1U) == 0;
      outside += !zero && std::abs(exponent) > kSafeExponent ? 1 : 0;
      values[at + i] = same_bits<float>(bits);
      exponents[at + i] = zero ? kZeroExponent : static_cast<std::int16_t>(exponent);
    }
    safe = safe && outside == 0;
  }
};

void round_sums(const TensorCore& core, const PanelRow<double>& sums, PanelRow<float>& c) {
  if (core.accumulator == DType::fp32) {
    const std::uint64_t kept = ~std::uint64_t{0} << static_cast<unsigned>(52 - core.result_bits);
    for (Index j = 0; j < kPanelCols; ++j)
      c[j] = static_cast<float>(same_bits<double>(same_bits<std::uint64_t>(sums[j]) & kept));
    return;
  }
  for (Index j = 0; j < kPanelCols; ++j) {
    // Adding and taking away this number rounds to fp16's last place, ties to even.
    const double binade = std::max(
        same_bits<double>(same_bits<std::uint64_t>(sums[j]) & 0x7ff0000000000000ULL), 0x1p-14);
    const double aligner = binade * 0x1.8p42;
    c[j] = static_cast<float>((sums[j] + aligner) - aligner);
  }
}

void add_block(const TensorCore& core, const Decoded& a, const Decoded& b, Range block,
               PanelRow<float>& c) {
  const int least = core.accumulator == DType::fp16 ? -14 : -126;
  const int floor = std::max<int>(core.exponent_floor, kLowestAlignment);
  PanelRow<std::int16_t> largest;
  for (Index j = 0; j < kPanelCols; ++j) {
    const int exponent =
        std::max(static_cast<int>((same_bits<std::uint32_t>(c[j]) >> 23U) & 0xffU) - 127, least);
    largest[j] = static_cast<std::int16_t>(c[j] == 0 ? floor : std::max(exponent, floor));
  }
  for (Index k = block.begin; k < block.end(); ++k) {
    const std::int16_t left = a.exponents[k];
    const std::int16_t* right = &b.exponents[k * kPanelCols];
    for (Index j = 0; j < kPanelCols; ++j)
      largest[j] = std::max(largest[j], static_cast<std::int16_t>(left + right[j]));
  }
  PanelRow<float> scale;
  PanelRow<double> sums;
  for (Index j = 0; j < kPanelCols; ++j) {
    scale[j] = same_bits<float>((127 + core.aligned_bits - largest[j]) << 23);
    sums[j] = static_cast<std::int32_t>(c[j] * scale[j]);
  }
  constexpr Index kTermsPerWord = 16;  // as many aligned products as always fit 32 bits
  for (Index first = block.begin; first < block.end(); first += kTermsPerWord) {
    PanelRow<std::int32_t> words{};
    for (Index k = first; k < std::min(first + kTermsPerWord, block.end()); ++k) {
      const float left = a.values[k];
      const float* right = &b.values[k * kPanelCols];
      for (Index j = 0; j < kPanelCols; ++j)
        words[j] += static_cast<std::int32_t>(left * right[j] * scale[j]);
    }
    for (Index j = 0; j < kPanelCols; ++j) sums[j] += words[j];
  }
  for (Index j = 0; j < kPanelCols; ++j)
    sums[j] *= double{same_bits<float>((127 - core.aligned_bits + largest[j]) << 23)};
  round_sums(core, sums, c);
}

// False if an fp16 accumulator overflowed.
SHARDIFF_VECTORISED bool multiply_row(const TensorCore& core, const SimulatedProduct& product,
                                      const Decoded& a, const Decoded& b, PanelRow<float>& total) {
  PanelRow<float> c{};
  total = c;
  for (const Range run : product.runs) {
    if (product.promote) c.fill(0);
    for (Index k = run.begin; k < run.end(); k += core.block) {
      add_block(core, a, b, {k, std::min<Index>(core.block, run.end() - k)}, c);
      if (core.accumulator == DType::fp16 &&
          std::ranges::any_of(c, [](float v) { return std::abs(v) > 65504; }))
        return false;
    }
    for (Index j = 0; j < kPanelCols; ++j) total[j] = product.promote ? total[j] + c[j] : c[j];
  }
  return true;
}

}  // namespace

void tensor_core_product(const TensorCore& core, const SimulatedProduct& product, float* out) {
  std::vector<Decoded> rows;
  rows.reserve(product.m);
  for (Index row = 0; row < product.m; ++row)
    rows.emplace_back(product.k).set(0, product.a + (row * product.k), product.k, core.input);
  constexpr Index kRowsPerTask = 256;
  const Index bands = ceil_div(product.m, kRowsPerTask);
  parallel_for(ceil_div(product.n, kPanelCols) * bands, [&](Index task) {
    const Index first_col = task / bands * kPanelCols;
    const Index cols = std::min(kPanelCols, product.n - first_col);
    Decoded panel(product.k * kPanelCols);
    for (Index k = 0; k < product.k; ++k)
      panel.set(k * kPanelCols, product.b + (k * product.n) + first_col, cols, core.input);
    const Index first_row = task % bands * kRowsPerTask;
    for (Index row = first_row; row < std::min(first_row + kRowsPerTask, product.m); ++row) {
      PanelRow<float> total;
      if (core.via_fp16 || !panel.safe || !rows[row].safe ||
          !multiply_row(core, product, rows[row], panel, total)) {
        for (Index j = 0; j < cols; ++j)
          total[j] = tensor_core_element(core, product, row, first_col + j);
      }
      std::copy_n(total.begin(), cols, out + (row * product.n) + first_col);
    }
  });
}

}  // namespace shardiff
