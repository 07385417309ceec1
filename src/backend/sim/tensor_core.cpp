#include "shardiff/backend/sim/tensor_core.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "shardiff/numeric/error.hpp"

namespace shardiff {
namespace {

constexpr int kNoFloor = -1000;
constexpr int kLargestBlock = 32;

// A number as significand * 2^(exponent - fraction_bits).
struct Term {
  Index significand = 0;
  int exponent = 0;
  int fraction_bits = 0;
};

// Subnormals are not normalised: they keep the smallest normal's exponent.
Term term_of(float value, DType dtype) {
  const Format& format = format_of(dtype);
  const int exponent = value == 0 ? 0 : std::max(std::ilogb(value), format.min_exponent);
  // The cast also drops the low 13 bits of an fp32 word that is read as tf32.
  return {static_cast<Index>(std::ldexp(double{value}, format.fraction_bits - exponent)), exponent,
          format.fraction_bits};
}

float round_block_sum(const TensorCore& core, double sum) {
  if (sum == 0) return 0;
  const bool half = core.accumulator == DType::fp16;
  const Format& format = format_of(core.accumulator);
  const int last_place = std::max(std::ilogb(sum), format.min_exponent) -
                         (half ? format.fraction_bits : core.result_bits);
  const double units = std::ldexp(sum, -last_place);
  const double rounded = std::ldexp(half ? std::nearbyint(units) : std::trunc(units), last_place);
  if (std::abs(rounded) > format.largest) return std::copysign(INFINITY, static_cast<float>(units));
  return rounded == 0 ? 0 : static_cast<float>(rounded);
}

float canonical_nan(float value) {
  return std::isnan(value) ? same_bits<float>(0x7fffffffU) : value;
}

float as_input(float value, DType dtype) {
  return dtype == DType::tf32 ? same_bits<float>(same_bits<std::uint32_t>(value) & ~0x1fffU)
                              : value;
}

float one_block(const TensorCore& core, std::span<const float> a, std::span<const float> b,
                float c) {
  double special = std::isfinite(c) ? 0 : c;
  std::array<Term, kLargestBlock + 1> terms{};
  for (std::size_t k = 0; k < a.size(); ++k) {
    const float left = as_input(a[k], core.input);
    const float right = as_input(b[k], core.input);
    if (!std::isfinite(left) || !std::isfinite(right)) {
      special += double{left} * double{right};
      continue;
    }
    const Term x = term_of(left, core.input);
    const Term y = term_of(right, core.input);
    terms[k] = {x.significand * y.significand, x.exponent + y.exponent,
                x.fraction_bits + y.fraction_bits};
  }
  if (special != 0) return canonical_nan(static_cast<float>(special));
  terms.back() = term_of(c, core.accumulator);

  int largest = core.exponent_floor;
  for (const Term& term : terms) {
    if (term.significand != 0) largest = std::max(largest, term.exponent);
  }
  Index total = 0;
  for (const Term& term : terms) {
    if (term.significand == 0) continue;
    const int shift = core.aligned_bits - term.fraction_bits - (largest - term.exponent);
    const Index size = std::abs(term.significand);
    const Index aligned = shift >= 0 ? size << shift : size >> std::min(-shift, 63);
    total += term.significand < 0 ? -aligned : aligned;
  }
  return round_block_sum(core, std::ldexp(static_cast<double>(total), largest - core.aligned_bits));
}

// Two fp16 blocks over interleaved pairs, from zero, and then an ordinary addition of c.
float one_block_via_fp16(const TensorCore& core, std::span<const float> a, std::span<const float> b,
                         float c) {
  TensorCore half = core;
  half.input = DType::fp16;
  float sum = 0;
  for (const std::size_t which : {0U, 2U}) {
    std::array<float, kLargestBlock / 2> left{};
    std::array<float, kLargestBlock / 2> right{};
    for (std::size_t k = 0, slot = 0; k < a.size(); ++k) {
      if ((k & 2U) != which) continue;
      left[slot] = a[k];
      right[slot++] = b[k];
    }
    sum = one_block(half, left, right, sum);
  }
  return canonical_nan(round_to(sum + c, core.accumulator));
}

}  // namespace

Strings simulated_gpus() { return {"v100", "a100", "ada", "h100", "b200"}; }

std::string simulated_gpu_for(const std::string& gpu) {
  if (gpu == "a2") return "a100";
  if (gpu == "l40s") return "ada";
  if (gpu == "h200") return "h100";
  try {
    return simulated_gpus()[choose_word(gpu, simulated_gpus())];
  } catch (const InputError& error) {
    throw InputError("no such simulated GPU: {}", error.what());
  }
}

std::string simulated_gpu_for_capability(const std::string& capability) {
  if (capability == "7.0") return "v100";
  if (capability == "8.0" || capability == "8.6") return "a100";
  if (capability == "8.9") return "ada";
  if (capability == "9.0") return "h100";
  if (capability == "10.0") return "b200";
  throw Unsupported("no simulated GPU has the arithmetic of compute capability {}", capability);
}

TensorCore tensor_core(const std::string& gpu, DType input, DType accumulator) {
  const bool half = accumulator == DType::fp16;
  const bool ampere = gpu == "a100" || gpu == "ada";
  const bool exists = gpu == "v100" ? input == DType::fp16 : !is_fp8(input) || gpu != "a100";
  const bool accumulates =
      accumulator == DType::fp32 || (half && (input == DType::fp16 || is_fp8(input)));
  if (!exists || !accumulates) {
    throw Unsupported("the {} has no tensor-core instruction for {} with a {} accumulator", gpu,
                      name_of(input), name_of(accumulator));
  }
  if (gpu == "v100") return {input, accumulator, 4, 23, 23, half ? -19 : kNoFloor};
  if (is_fp8(input)) {
    if (gpu == "ada") return {input, accumulator, 16, 13, 13, kNoFloor};
    if (half) return {input, accumulator, 32, 25, 23, -21, true};
    return gpu == "h100" ? TensorCore{input, accumulator, 32, 13, 13, kNoFloor}
                         : TensorCore{input, accumulator, 32, 25, 23, kNoFloor};
  }
  const int block = (ampere ? 8 : 16) / (input == DType::tf32 ? 2 : 1);
  if (ampere) return {input, accumulator, block, 24, 23, half ? -20 : -132};
  return {input, accumulator, block, 25, 23, half ? -21 : -133};
}

float tensor_core_dot(const TensorCore& core, std::span<const float> a, std::span<const float> b,
                      float c) {
  const auto block = static_cast<std::size_t>(core.block);
  for (std::size_t k = 0; k < a.size(); k += block) {
    const std::size_t count = std::min(block, a.size() - k);
    c = (core.via_fp16 ? one_block_via_fp16 : one_block)(core, a.subspan(k, count),
                                                         b.subspan(k, count), c);
  }
  return c;
}

float tensor_core_element(const TensorCore& core, const SimulatedProduct& product, Index row,
                          Index col) {
  std::vector<float> column(product.k);
  for (Index k = 0; k < product.k; ++k) column[k] = product.b[(k * product.n) + col];
  float total = 0;
  for (const Range run : product.runs) {
    const auto size = static_cast<std::size_t>(run.size);
    const float sum =
        tensor_core_dot(core, {product.a + (row * product.k) + run.begin, size},
                        {column.data() + run.begin, size}, product.promote ? 0 : total);
    total = product.promote ? canonical_nan(total + sum) : sum;
  }
  return total;
}

}  // namespace shardiff
