#pragma once

#include <optional>

#include "shardiff/mesh/chunk.hpp"
#include "shardiff/mesh/layout.hpp"

// Where in a tensor each rank's chunk lies.
namespace shardiff {

// The ranks that hold one whole tensor between them: the chunks of each term of its sum.
using CopyChunks = std::vector<std::vector<Chunk>>;

// Checks a layout against the chunks' shapes, or guesses one from them.
[[nodiscard]] Layout resolve_layout(const Shape& full, const std::vector<Chunk>& held,
                                    const std::optional<Layout>& given);

// Sets each chunk's offsets and sizes, and sorts them into copies. Ranks that hold nothing but
// padding are taken out of `held`.
[[nodiscard]] std::vector<CopyChunks> place_chunks(const Shape& full, const Layout& layout,
                                                   std::vector<Chunk>& held);

}  // namespace shardiff
