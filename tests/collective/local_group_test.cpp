#include "../support.hpp"
#include "shardiff/collective/group.hpp"

namespace shardiff {
namespace {

// In bf16, 256 + 1 ties back to 256, so the sum shows whether the ones met each other first.
PerRank one_large_rank(Index elements) {
  PerRank parts;
  for (const float value : {256.0F, 1.0F, 1.0F, 0.0F})
    parts.push_back(filled(DType::bf16, {elements}, value));
  return parts;
}

}  // namespace

TEST_CASE("each order adds as it is documented to") {
  const auto group = make_local_group(4);
  const auto sum = [&](ReduceOrder order) {
    return group->all_reduce(one_large_rank(1), {group->everyone(), order}).back().at(0);
  };
  CHECK(sum(ReduceOrder::sequential) == 256);  // ((256 + 1) + 1) + 0
  CHECK(sum(ReduceOrder::pairwise) == 256);    // (256 + 1) + (1 + 0)
  CHECK(sum(ReduceOrder::tree) == 258);        // 256 + ((1 + 1) + 0)
}

TEST_CASE("a ring's order depends on where an element lies") {
  const auto group = make_local_group(4);
  const Tensor sum = group->all_reduce(one_large_rank(32), {group->everyone()}).front();
  // Chunks are 16 bytes, and chunk c starts at rank c + 1.
  CHECK(std::vector{sum.at(7), sum.at(8), sum.at(16), sum.at(24)} ==
        std::vector<double>{258, 256, 256, 256});
  const PerRank blocks = group->reduce_scatter(one_large_rank(4), {group->everyone()});
  CHECK(std::vector{blocks[0].at(0), blocks[1].at(0)} == std::vector<double>{258, 256});
}

TEST_CASE("every order adds every rank exactly once") {
  for (Index ranks = 1; ranks <= 20; ++ranks) {
    PerRank parts;
    for (Index rank = 0; rank < ranks; ++rank)
      parts.push_back(fp32({1}, {static_cast<float>(1 << rank)}));
    for (const auto order :
         {ReduceOrder::ring, ReduceOrder::tree, ReduceOrder::sequential, ReduceOrder::pairwise}) {
      CHECK(make_local_group(ranks)->all_reduce(parts, {{ranks}, order}).front().at(0) ==
            (1 << ranks) - 1);
    }
  }
}

TEST_CASE("the groups along an axis communicate apart") {
  const PerRank parts{fp32({1}, {0}), fp32({1}, {1}), fp32({1}, {2}), fp32({1}, {3})};
  CHECK(make_local_group(4)->all_gather(parts, {2})[3].floats() == Floats{2, 3});
  CHECK(make_local_group(4)->all_gather(parts, {2, 2})[3].floats() == Floats{1, 3});
}

}  // namespace shardiff
