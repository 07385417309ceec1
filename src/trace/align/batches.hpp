#pragma once

#include <algorithm>
#include <limits>

#include "rows.hpp"

// What the model was given.
namespace shardiff {

// The key with the largest count. There must be one.
template <class Key>
const std::pair<const Key, Index>& commonest(const std::map<Key, Index>& counts) {
  return *std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; });
}

inline constexpr Index kEveryCall = std::numeric_limits<Index>::max();

// The input of which each side has rows that the other lacks, or "" for tokens. Padding is on one
// side only, and so is a part of the batch that the ranks left out. The reference's calls after
// `last_call` do not count: in generation, a fault is what makes their tokens differ.
[[nodiscard]] std::optional<std::string> other_data(const Matcher& matcher, Index step,
                                                    Index last_call);

// How many times as much data as the reference the ranks had together. Copies and padding do not
// count. It is 1 if they lack any of the reference's.
[[nodiscard]] double batch_ratio(const Matcher& matcher, Index step);

// The first floating-point input of a call, or null.
[[nodiscard]] const StepValue* first_input(const StepGraph& graph, Index call);

// The shape of the tokens that a pass was given, or of its first input without the features.
[[nodiscard]] Shape batch_shape(const StepGraph& graph, Index call);

// Whether two calls, on any sides, belong to passes over the same input.
[[nodiscard]] bool had_same_input(const StepGraph& a, Index call_in_a, const StepGraph& b,
                                  Index call_in_b);

}  // namespace shardiff
