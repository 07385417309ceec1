#include <algorithm>

#include "../support.hpp"
#include "shardiff/backend/cpu/cpu_backend.hpp"
#include "shardiff/backend/schedule.hpp"
#include "shardiff/ops/execution.hpp"

namespace shardiff {
namespace {

// A device's threads run in no set order. Running them backwards must change nothing.
struct BackwardsTeam {
  template <class Work>
  void each(Index count, Work work) const {
    for (Index i = count - 1; i >= 0; --i) work(i);
  }
};

template <class K>
bool ignores_thread_order(const K& kernel, const Floats& output) {
  run_on_host(kernel);
  const Floats forwards(output.begin(), output.end());
  typename K::Shared shared{};
  for (Index block = kernel.blocks() - 1; block >= 0; --block)
    kernel(BackwardsTeam{}, block, shared);
  return forwards == output;
}

}  // namespace

TEST_CASE("kernels give the same bits vectorised, and one thread at a time in any order") {
  for (const Index cols : {1, 5, 127, 513, 1100}) {
    const Floats x = normal(DType::fp32, {2 * cols}, "x", 1, 3).floats();
    const Floats pair{0.5F, 2};
    const NormalisedRows rows{span_of(x), span_of(pair), span_of(pair), cols};
    Floats out(4);
    for (const auto style : {NormStyle::torch, NormStyle::apex}) {
      CHECK(ignores_thread_order(
          RowMoments{span_of(x), output_span(out, {0, 2}), output_span(out, {2, 2}), cols, true,
                     style, DType::fp16, DType::fp32},
          out));
    }
    CHECK(ignores_thread_order(RowGradientSums{rows, span_of(x), span_of(x),
                                               output_span(out, {0, 2}), output_span(out, {2, 2})},
                               out));
    CHECK(ignores_thread_order(
        ChunkPowers{span_of(x), output_span(out, {0, 1}), NormType::two, DType::fp32}, out));
  }
}

TEST_CASE("the quick sum of squares has the bits of the general one") {
  const Floats x = normal(DType::fp32, {3001}, "x").floats();
  Floats squares(x.size());
  std::ranges::transform(x, squares.begin(), [](float value) { return value * value; });
  Floats totals(2);
  run_on_host(ChunkPowers{span_of(x), output_span(totals, {0, 1}), NormType::two, DType::fp32});
  run_on_host(
      ChunkPowers{span_of(squares), output_span(totals, {1, 1}), NormType::one, DType::fp32});
  CHECK(totals[0] == totals[1]);
}

TEST_CASE("the Llama and apex norms round before the gain") {
  const Floats x{1 + 0x1p-8F};  // a tie in bf16, which rounds down to 1
  const Floats zero{0};
  const Floats one{1};
  const Floats gain{3};
  Floats y(1);
  const auto output = [&](NormStyle style) {
    run_on_host(NormOutput{{span_of(x), span_of(zero), span_of(one), 1},
                           span_of(gain),
                           {},
                           output_span(y),
                           style,
                           DType::bf16});
    return Bf16::round(y[0]);
  };
  CHECK(output(NormStyle::torch) == 3 + 0x1p-6F);
  CHECK(output(NormStyle::llama) == 3);
}

TEST_CASE("split-K schemes round where they say") {
  // The slices' sums are 256, 1 and 1.
  Gemm gemm{Pass::forward, Tensor::from(DType::bf16, {1, 3}, {256, 1, 1}),
            filled(DType::bf16, {1, 3}, 1), DType::bf16};
  const auto result = [&](SplitScheme scheme) {
    return run_schedule(gemm, {.split_k = 3, .grain = 1, .scheme = scheme}, ordered_product).at(0);
  };
  CHECK(result(SplitScheme::compute_type) == 258);
  CHECK(result(SplitScheme::output_type) == 258);
  CHECK(result(SplitScheme::in_place) == 256);
  CHECK(split_k_slices(200, {.split_k = 2}) == std::vector<Range>{{0, 128}, {128, 72}});
}

}  // namespace shardiff
