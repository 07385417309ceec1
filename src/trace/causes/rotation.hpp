#pragma once

#include <optional>
#include <span>

#include "shardiff/numeric/dtype.hpp"

// Whether one head's vector is another's after a rotary embedding, in any of its usual layouts.
namespace shardiff {

using HeadVector = std::span<const float>;

struct Rotation {
  double angle = 0;      // of the first pair of features, which turns by 1 for each position
  double precision = 0;  // of that angle
  double misfit = 0;     // what no rotation explains, relative to the vector's length
  bool is_none = false;  // the two point the same way
  bool has_other_pairs = false;  // they have only their length in common

  // The whole number of positions that gives the angle, if a small one does.
  [[nodiscard]] std::optional<Index> offset(Index most) const;
};

[[nodiscard]] double length_of(HeadVector a);
[[nodiscard]] double cosine_of(HeadVector a, HeadVector b);

// Lengths are ignored, since some kernels are given vectors that have been scaled already.
// `noise` is how far apart, relative to their length, two equal vectors may be.
[[nodiscard]] std::optional<Rotation> rotation_between(HeadVector from, HeadVector to,
                                                       double noise);

}  // namespace shardiff
