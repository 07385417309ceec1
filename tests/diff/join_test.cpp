#include "shardiff/diff/join.hpp"

#include "../support.hpp"

namespace shardiff {
namespace {

Joined join_vectors(const Shape& full, const std::vector<Floats>& ranks,
                    const std::string& layout = "") {
  std::vector<Piece> pieces;
  pieces.reserve(ranks.size());
  for (const auto& values : ranks)
    pieces.push_back({std::ssize(pieces), fp32({std::ssize(values)}, values), {}});
  return join("t", full, pieces,
              layout.empty() ? std::nullopt : std::optional(parse_layout(layout)));
}

}  // namespace

TEST_CASE("shards join by their shapes, uneven and empty ones too") {
  CHECK(join_vectors({3}, {{1, 2}, {3}, {}}).tensor().floats() == Floats{1, 2, 3});
  CHECK(refuses([] { join_vectors({5}, {{1, 2}, {3, 4}}); }, "add up to 4"));
}

TEST_CASE("replicas, and repeated groups of shards, are checked against each other") {
  CHECK(join_vectors({2}, {{1, 2}, {1, 2}}).replicas_agree());
  CHECK(join_vectors({2}, {{1}, {2}, {1}, {2}}).replicas_agree());
  CHECK(join_vectors({2}, {{1}, {2}, {1}, {3}}).copies.back().rank == 2);
}

TEST_CASE("layouts settle what shapes do not") {
  CHECK(join_vectors({2}, {{1, 2}, {10, 20}}, "partial").tensor().floats() == Floats{11, 22});
  CHECK(join_vectors({8}, {{1, 2, 5, 7}, {3, 4, 6, 8}}, "fused:4,2,2").tensor().floats() ==
        Floats{1, 2, 3, 4, 5, 6, 7, 8});
  CHECK(join_vectors({1, 3}, {{1, 2}, {3, 0}}, "flat").tensor().floats() == Floats{1, 2, 3});
  CHECK(join_vectors({5}, {{1, 2}, {3, 4}, {5, 0}, {0, 0}}, "flat").replicas_agree());
  CHECK(refuses([] { std::ignore = parse_layout("dim:x"); }, "is not a layout"));
}

}  // namespace shardiff
