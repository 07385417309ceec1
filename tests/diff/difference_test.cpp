#include "shardiff/diff/difference.hpp"

#include "../support.hpp"
#include "shardiff/numeric/rounding.hpp"

namespace shardiff {
namespace {

auto fields_of(const Difference& d) {
  const auto bits = [](const Greatest& g) {
    return std::pair(std::isnan(g.value) ? 1 : same_bits<std::uint64_t>(g.value), g.at);
  };
  return std::tuple(d.different, d.first_at, bits(d.max_abs), d.max_ulps, d.ulp_histogram,
                    d.mismatched, bits(d.mismatch_abs), bits(d.mismatch_rel), d.actual_hash);
}

}  // namespace

TEST_CASE("a diff on paper") {
  const Difference d = difference(fp32({4}, {1, 0, 100, 2}),
                                  fp32({4}, {1 + 0x1p-22F, -0.0F, 101, 2.5}), {1e-3, 1e-5});
  CHECK(d.different == 4);
  CHECK(d.ulp_histogram[0] == 1);  // the two zeros
  CHECK(d.ulp_histogram[1] == 1);
  CHECK(d.max_ulps == 1U << 21U);
  CHECK(d.mismatched == 2);
  CHECK(std::pair(d.mismatch_abs.value, d.mismatch_abs.at) == std::pair(1.0, Index{2}));
  CHECK(std::pair(d.mismatch_rel.value, d.mismatch_rel.at) == std::pair(0.25, Index{3}));
}

TEST_CASE("NaN matches only when asked, and infinity only itself") {
  const Tensor special = fp32({3}, {NAN, INFINITY, 1});
  CHECK(difference(special, special, {}).different == 0);
  CHECK(difference(special, special, {}).mismatched == 1);
  CHECK(difference(special, special, {.equal_nan = true}).mismatched == 0);
  CHECK(difference(fp32({1}, {INFINITY}), fp32({1}, {1}), {1, 1}).mismatched == 1);
}

TEST_CASE("the allowed error is rounded to the tensor's dtype") {
  // 0.0078 is below one bf16 step at 1, which is 0.0078125, but rounds up to it.
  const auto mismatched = [](DType dtype) {
    return difference(Tensor::from(dtype, {1}, {1}), Tensor::from(dtype, {1}, {1.0078125F}),
                      {0, 0.0078})
        .mismatched;
  };
  CHECK(mismatched(DType::bf16) == 0);
  CHECK(mismatched(DType::fp32) == 1);
}

TEST_CASE("the fast diff equals the plain one") {
  Dice dice("diff");
  for (int round = 0; round < 150; ++round) {
    const auto dtypes = {DType::fp32, DType::fp16, DType::bf16, DType::e4m3, DType::fp64};
    const DType dtype = dice.one_of(dtypes);
    const auto size = dice.one_of<Index>({1, 15, 1023, 1025, 3000});
    Floats expected =
        normal(DType::fp32, {size}, std::to_string(round), dice.one_of({1e-6F, 1.0F, 3e4F}))
            .floats();
    Floats actual = expected;
    for (float& value : actual)
      value *= 1 + (dice.one_of({0.0F, 0.0F, 1e-6F, 1e-3F, 2e-2F}) * dice.one_of({-1.0F, 1.0F}));
    for (Floats* values : {&expected, &actual})
      (*values)[dice.between(0, size - 1)] =
          dice.one_of({0.0F, -0.0F, -1.0F, 1e-40F, 3e38F, INFINITY, NAN});
    const Tensor e = Tensor::from(dtype, {size}, expected);
    const Tensor a = Tensor::from(round % 4 == 0 ? dice.one_of(dtypes) : dtype, {size}, actual);
    const Tolerance tolerance = default_tolerance(e.dtype(), a.dtype());
    INFO("round " << round);
    CHECK(fields_of(difference(e, a, tolerance)) == fields_of(plain_difference(e, a, tolerance)));
  }
}

TEST_CASE("the lines that differ are those in which the plain diff finds something") {
  Dice dice("lines");
  for (int round = 0; round < 60; ++round) {
    const DType dtype = dice.one_of({DType::fp32, DType::fp16, DType::bf16, DType::fp64});
    const Shape shape{dice.one_of<Index>({1, 3, 90}), dice.one_of<Index>({1, 7, 1100})};
    const Floats expected = normal(dtype, shape, std::to_string(round), 1).floats();
    Floats actual = expected;
    const auto tolerance =
        round % 2 == 0 ? std::optional(default_tolerance(dtype, dtype)) : std::nullopt;
    DifferingLines wanted{std::vector<bool>(shape[0]), std::vector<bool>(shape[1])};
    for (int change = 0; change < 6; ++change) {
      const Index place = dice.between(0, std::ssize(actual) - 1);
      if (actual[place] != expected[place]) continue;
      actual[place] *= dice.one_of({1.000001F, 1.001F, 1.016F, -1.0F, INFINITY, NAN});
      const Difference found = plain_difference(Tensor::from(dtype, {1}, Floats{expected[place]}),
                                                Tensor::from(dtype, {1}, Floats{actual[place]}),
                                                tolerance.value_or(Tolerance{}));
      if ((tolerance ? found.mismatched : found.different) == 0) continue;
      wanted.rows[place / shape[1]] = true;
      wanted.cols[place % shape[1]] = true;
    }
    const DifferingLines lines = differing_lines(Tensor::from(dtype, shape, expected),
                                                 Tensor::from(dtype, shape, actual), tolerance);
    INFO("round " << round);
    CHECK(lines.rows == wanted.rows);
    CHECK(lines.cols == wanted.cols);
  }
}

}  // namespace shardiff
