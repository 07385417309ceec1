#include "../support.hpp"
#include "shardiff/numeric/buffer.hpp"
#include "shardiff/numeric/hash.hpp"
#include "shardiff/numeric/parallel.hpp"

namespace shardiff {

TEST_CASE("chunks are cut as torch.chunk cuts them") {
  CHECK(chunks(7, 3) == std::vector<Range>{{0, 3}, {3, 3}, {6, 1}});
  CHECK(chunks(5, 4) == std::vector<Range>{{0, 2}, {2, 2}, {4, 1}, {5, 0}});
}

TEST_CASE("scratch memory is lent again only once its borrower has finished") {
  constexpr Index kFloats = Index{1} << 22;
  const ScopedScratchReuse reuse;
  std::optional<Buffer<float>> first(kFloats);
  const float* address = first->data();
  const Buffer<float> second(kFloats);
  CHECK(second.data() != address);

  first.reset();
  CHECK(Buffer<float>(2 * kFloats).data() != address);
  CHECK(Buffer<float>(kFloats - 1).data() == address);
}

TEST_CASE("slices along any dimension concatenate to the whole") {
  const Tensor whole = normal(DType::bf16, {3, 7, 5}, "whole");
  for (int dim = 0; dim < 3; ++dim) {
    std::vector<Tensor> parts;
    for (const Range range : chunks(whole.extent(dim), 4))
      parts.push_back(slice(whole, dim, range));
    CHECK(bitwise_equal(concatenate(parts, dim), whole));
    CHECK(hash_of(concatenate(parts, dim)) == hash_of(whole));
  }
}

TEST_CASE("views read the elements that they name") {
  const Tensor matrix = fp32({2, 3}, {0, 1, 2, 3, 4, 5});
  CHECK(slice(matrix, 1, {1, 2}).floats() == Floats{1, 2, 4, 5});
  CHECK(transposed(matrix).floats() == Floats{0, 3, 1, 4, 2, 5});
  CHECK(strided(matrix.flattened(), {2, 2}, {0, 2}, 1).floats() == Floats{1, 3, 1, 3});
  CHECK(refuses([&] { std::ignore = strided(matrix.flattened(), {2, 2}, {5, 1}, 0); },
                "leaves its storage"));
}

TEST_CASE("impossible shapes are refused") {
  CHECK(refuses([] { std::ignore = element_count(Shape(17, 1)); }, "the limit is 16"));
  CHECK(refuses([] { std::ignore = element_count({Index{1} << 40, Index{1} << 40, 0}); },
                "no tensor can have"));
}

TEST_CASE("normal values have the moments and the tail of a normal distribution") {
  double sum = 0;
  double squares = 0;
  double beyond_three = 0;
  constexpr Index kCount = 400'000;
  for (const float value : normal(DType::fp32, {kCount}, "moments").floats()) {
    sum += value;
    squares += value * value;
    beyond_three += std::abs(value) > 3 ? 1 : 0;
  }
  CHECK(std::abs(sum / kCount) < 0.006);
  CHECK(std::abs((squares / kCount) - 1) < 0.01);
  CHECK(std::abs((beyond_three / kCount) - 0.0027) < 0.0004);
}

TEST_CASE("a task's failure reaches the caller") {
  CHECK(refuses(
      [] {
        parallel_for(64, [](Index i) {
          if (i == 40) throw InputError("task {}", i);
        });
      },
      "task 40"));
}

}  // namespace shardiff
