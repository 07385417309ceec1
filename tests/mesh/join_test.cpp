#include "shardiff/mesh/join.hpp"

#include "../support.hpp"

namespace shardiff {
namespace {

Joined join_vectors(const Shape& full, const std::vector<Floats>& ranks,
                    const std::string& layout = "") {
  std::vector<Chunk> pieces;
  pieces.reserve(ranks.size());
  for (const auto& values : ranks)
    pieces.push_back({std::ssize(pieces), fp32({std::ssize(values)}, values)});
  return join("t", full, pieces,
              layout.empty() ? std::nullopt : std::optional(parse_layout(layout)));
}

// A 2 x 4 tensor that holds 1 to 8.
Joined join_on_mesh(const std::string& layout, const Shape& shape,
                    const std::vector<Floats>& ranks) {
  std::vector<Chunk> held;
  held.reserve(ranks.size());
  for (const auto& values : ranks) held.push_back({std::ssize(held), fp32(shape, values)});
  return join("t", {2, 4}, held, parse_layout(layout, parse_mesh("dp=2,tp=2")));
}

}  // namespace

TEST_CASE("consecutive ranks lie along a mesh's last axis") {
  const Mesh mesh = parse_mesh("pp=2, dp=3, tp=4");
  CHECK(mesh.size() == 24);
  CHECK(std::vector{mesh.axis("pp").position(19), mesh.axis("dp").position(19),
                    mesh.axis("tp").position(19)} == std::vector<Index>{1, 1, 3});
  CHECK(mesh.axis("dp").leader(19) == 15);
  CHECK(refuses([] { std::ignore = parse_mesh("2x4"); }, "such as dp=2,tp=4"));
  CHECK(refuses([] { std::ignore = parse_mesh("a=1024,b=1e15"); }, "the limit, 1024"));
}

TEST_CASE("each axis of a mesh has a placement of its own") {
  const Floats whole{1, 2, 3, 4, 5, 6, 7, 8};
  const auto joins = [&](const char* layout, const Shape& shape, const std::vector<Floats>& ranks) {
    const Joined held = join_on_mesh(layout, shape, ranks);
    return held.replicas_agree() && held.tensor().floats() == whole;
  };
  CHECK(joins("dim:0/dim:1", {1, 2}, {{1, 2}, {3, 4}, {5, 6}, {7, 8}}));
  CHECK(joins("dim:-1/dim:0", {1, 2}, {{1, 2}, {5, 6}, {3, 4}, {7, 8}}));
  CHECK(joins("dim:1/dim:1", {2, 1}, {{1, 5}, {2, 6}, {3, 7}, {4, 8}}));
  CHECK(joins("dim:0/replica", {1, 4}, {{1, 2, 3, 4}, {1, 2, 3, 4}, {5, 6, 7, 8}, {5, 6, 7, 8}}));
  CHECK(joins("dim:0/partial", {1, 4}, {{1, 1, 1, 1}, {0, 1, 2, 3}, {5, 5, 5, 5}, {0, 1, 2, 3}}));
  CHECK(joins("flat/replica", {5},
              {{1, 2, 3, 4, 5}, {1, 2, 3, 4, 5}, {6, 7, 8, 0, 0}, {6, 7, 8, 0, 0}}));

  const Joined apart = join_on_mesh("dim:0/replica", {1, 4},
                                    {{1, 2, 3, 4}, {1, 2, 3, 4}, {5, 6, 7, 8}, {5, 6, 7, 0}});
  CHECK(apart.copies.back().rank == 1);
  CHECK(apart.chunks.back().offsets == Shape{1, 0});
  CHECK(refuses([] { join_on_mesh("dim:0/dim:1", {1, 2}, {{1, 2}}); }, "the mesh has 4 ranks"));
  CHECK(refuses([] { std::ignore = parse_layout("dim:0/dim:1"); }, "needs a --mesh with 2 axes"));
}

TEST_CASE("chunks are assembled by their offsets, and a gap or an overlap is named") {
  const auto with_second_at = [](Index offset) {
    return assemble({4}, {{0, fp32({2}, {3, 4}), {offset}, {2}}, {1, fp32({2}, {1, 2}), {0}, {2}}});
  };
  CHECK(with_second_at(2).floats() == Floats{1, 2, 3, 4});
  CHECK(refuses([&] { with_second_at(3); }, "leave a gap at 2"));
  CHECK(refuses([&] { with_second_at(1); }, "overlap at 1"));
  CHECK(refuses([&] { with_second_at(0); }, "ranks 0 and 1 hold the same part"));
}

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
