#include "shardiff/backend/sim/tensor_core.hpp"

#include "../support.hpp"

namespace shardiff {
namespace {

Floats awkward_values(DType dtype, Index count, Dice& dice) {
  const auto spread = dice.one_of<Index>({0, 0, 6, 34, 130});
  const bool specials = dice.between(0, 3) == 0;
  const bool one_sign = dice.between(0, 2) == 0;
  Floats values = normal(DType::fp32, {count}, std::to_string(dice.between(0, 1 << 30))).floats();
  for (float& value : values) {
    value = std::ldexp(one_sign ? 1.99F - (std::abs(value) / 64) : value,
                       static_cast<int>(dice.between(-spread, spread)));
    if (dice.between(0, 15) == 0)
      value = dice.one_of({0.0F, -0.0F,
                           static_cast<float>(smallest_normal(dtype) / 2) *
                               (dtype == DType::bf16 || dtype == DType::tf32 ? 0.0F : 1.0F)});
    if (specials && dice.between(0, 300) == 0)
      value = dice.one_of({INFINITY, -INFINITY, NAN, 1e-40F});
    if (dtype != DType::tf32) value = round_to(value, dtype);
  }
  return values;
}

}  // namespace

TEST_CASE("Hopper keeps one more bit on alignment than Ampere") {
  const Floats a(4, 0x1p-12F);
  const Floats b(4, 0x1p-13F);
  CHECK(tensor_core_dot(tensor_core("h100", DType::fp16, DType::fp32), a, b, 1) == 1 + 0x1p-23F);
  CHECK(tensor_core_dot(tensor_core("a100", DType::fp16, DType::fp32), a, b, 1) == 1);
}

TEST_CASE("tensor cores truncate toward zero, and have their own special values") {
  const TensorCore core = tensor_core("h100", DType::bf16, DType::fp32);
  CHECK(tensor_core_dot(core, Floats{-0x1.8p-24F}, Floats{1}, -1) == -1);
  CHECK(same_bits<std::uint32_t>(tensor_core_dot(core, Floats{INFINITY}, Floats{0}, 0)) ==
        0x7fffffffU);
  CHECK(!std::signbit(tensor_core_dot(core, Floats{-1}, Floats{0}, -0.0F)));
  CHECK(refuses([] { std::ignore = tensor_core("v100", DType::bf16, DType::fp32); },
                "no tensor-core instruction"));
}

TEST_CASE("the fast product equals the oracle on every kind of input") {
  Dice dice("tensor cores");
  Index compared = 0;
  for (int round = 0; round < 500; ++round) {
    const std::string gpu = simulated_gpus()[dice.between(0, 4)];
    const DType input = gpu == "v100" ? DType::fp16
                                      : dice.one_of({DType::fp16, DType::bf16, DType::tf32,
                                                     gpu == "a100" ? DType::bf16 : DType::e4m3,
                                                     gpu == "a100" ? DType::fp16 : DType::e5m2});
    const bool half = (input == DType::fp16 || is_fp8(input)) && dice.between(0, 2) == 0;
    const TensorCore core = tensor_core(gpu, input, half ? DType::fp16 : DType::fp32);
    const auto n = dice.one_of<Index>({1, 9, 65});
    const Index k = dice.between(1, 100);
    const Index cut = dice.between(0, k);
    const Floats a = awkward_values(input, 2 * k, dice);
    const Floats b = awkward_values(input, k * n, dice);
    const SimulatedProduct product{a.data(),      b.data(), 2, n, k, {{0, cut}, {cut, k - cut}},
                                   round % 3 == 0};
    Floats fast(2 * n);
    tensor_core_product(core, product, fast.data());
    Index wrong = 0;
    for (Index i = 0; i < 2 * n; ++i, ++compared) {
      wrong += same_bits<std::uint32_t>(fast[i]) ==
                       same_bits<std::uint32_t>(tensor_core_element(core, product, i / n, i % n))
                   ? 0
                   : 1;
    }
    INFO("round " << round << ' ' << gpu << ' ' << name_of(input));
    CHECK(wrong == 0);
  }
  CHECK(compared > 20000);
}

}  // namespace shardiff
