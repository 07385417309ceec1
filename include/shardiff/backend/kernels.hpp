#pragma once

#include <cmath>
#include <variant>

#include "shardiff/config/styles.hpp"
#include "shardiff/numeric/random.hpp"
#include "shardiff/numeric/rounding.hpp"

// Kernels that the host compiler and nvcc both compile. Their order of operations is the contract.
//
// A kernel is a struct of arguments. It runs as blocks() independent blocks, each worked by a
// team: team.each(n, f) calls f(0) ... f(n - 1), in any order or at once, and then waits for all.
// `shared` is the block's scratch memory. Values are fp32; callers widen and narrow them.
namespace shardiff {

template <class T>
struct Span {
  T* data = nullptr;
  Index size = 0;
  SHARDIFF_HOST_DEVICE T& operator[](Index i) const { return data[i]; }
};
using In = Span<const float>;
using Out = Span<float>;

inline constexpr int kNormLanes = 128;
inline constexpr int kClipLanes = 512;
inline constexpr Index kClipChunk = 65536;
inline constexpr Index kColumnBlockRows = 32;

// Visits the lanes' pairs as a warp-shuffle reduction does: within each warp of 32, then the warps.
template <class Team, class Merge>
SHARDIFF_HOST_DEVICE void merge_lanes(Team team, int lanes, bool nearest_first, Merge merge) {
  for (int step = 0; step < 5; ++step) {
    const int distance = nearest_first ? 1 << step : 16 >> step;
    const int pairs = 16 >> step;
    team.each(lanes / 32 * pairs, [&](Index i) {
      const Index pair = i & (pairs - 1);
      const Index lane = ((i >> (4 - step)) * 32) + (nearest_first ? pair * 2 * distance : pair);
      merge(lane, lane + distance);
    });
  }
  for (int distance = lanes / 2; distance >= 32; distance /= 2) {
    team.each(distance / 32, [&](Index warp) { merge(warp * 32, (warp * 32) + distance); });
  }
}

// Lane l takes elements [l * group, (l + 1) * group) of every run of lanes * group, in order.
template <class Team, class Take>
SHARDIFF_HOST_DEVICE void deal_to_lanes(Team team, Index count, int lanes, int group, Take take) {
  for (Index base = 0; base < count; base += Index{lanes} * group) {
    for (int member = 0; member < group; ++member) {
      const Index active = (count - base - member + group - 1) / group;
      team.each(active < lanes ? active : lanes,
                [&](Index lane) { take(lane, base + (lane * group) + member); });
    }
  }
}

struct Moments {
  float count = 0;
  float mean = 0;
  float m2 = 0;  // the sum of squared deviations; for an RMS norm, of squares
};

SHARDIFF_HOST_DEVICE inline Moments merged(Moments own, Moments other) {
  const float count = own.count + other.count;
  if (count == 0) return own;
  const float inverse = 1.0F / count;
  const float own_share = own.count * inverse;
  const float delta = own.mean - other.mean;
  return {count, (other.count * inverse * other.mean) + (own_share * own.mean),
          other.m2 + own.m2 + (delta * delta * other.count * own_share)};
}

// Each row's mean and m2: Welford's method if centred, else a sum of squares.
struct RowMoments {
  static constexpr const char* kName = "row_moments";
  In x;
  Out mean;
  Out m2;
  Index cols;
  bool centred;
  NormStyle style;
  DType dtype;
  DType square_dtype;  // fp32 in correct code

  struct Shared {
    float count[kNormLanes], mean[kNormLanes], m2[kNormLanes];
  };
  [[nodiscard]] Index blocks() const { return mean.size; }
  template <class Visit>
  void spans(Visit visit) {
    visit(x), visit(mean), visit(m2);
  }

  template <class Team>
  SHARDIFF_HOST_DEVICE void operator()(Team team, Index row, Shared& s) const {
    const float* values = x.data + (row * cols);
    const bool apex = style == NormStyle::apex;
    const int group = apex && dtype == DType::fp16 ? 8 : 4;
    team.each(kNormLanes, [&](Index lane) { s.count[lane] = s.mean[lane] = s.m2[lane] = 0; });
    if (centred) {
      deal_to_lanes(team, cols, kNormLanes, group, [&](Index lane, Index i) {
        const float delta = values[i] - s.mean[lane];
        s.count[lane] += 1;
        const float quotient = (apex ? delta : 1.0F) / s.count[lane];
        s.mean[lane] += apex ? quotient : delta * quotient;
        s.m2[lane] += round_activation(delta * (values[i] - s.mean[lane]), square_dtype);
      });
    } else {
      deal_to_lanes(team, cols, kNormLanes, group, [&](Index lane, Index i) {
        s.count[lane] += 1;
        s.m2[lane] += round_activation(values[i] * values[i], square_dtype);
      });
    }
    merge_lanes(team, kNormLanes, apex, [&](Index a, Index b) {
      const Moments both =
          merged({s.count[a], s.mean[a], s.m2[a]}, {s.count[b], s.mean[b], s.m2[b]});
      s.count[a] = both.count;
      s.mean[a] = both.mean;
      s.m2[a] = both.m2;
    });
    team.each(1, [&](Index) {
      mean[row] = s.mean[0];
      m2[row] = s.m2[0];
    });
  }
};

// Rows with their statistics. An RMS norm's mean is zero.
struct NormalisedRows {
  In x;
  In mean;
  In rstd;
  Index cols;
  [[nodiscard]] SHARDIFF_HOST_DEVICE float at(Index row, Index col) const {
    return rstd[row] * (x[(row * cols) + col] - mean[row]);
  }
  template <class Visit>
  void spans(Visit visit) {
    visit(x), visit(mean), visit(rstd);
  }
};

struct NoShared {};

// torch rounds once. llama also rounds before the gain, and both it and apex before the bias.
struct NormOutput {
  static constexpr const char* kName = "norm_output";
  NormalisedRows rows;
  In weight;
  In bias;  // may be empty
  Out y;
  NormStyle style;
  DType dtype;

  using Shared = NoShared;
  [[nodiscard]] Index blocks() const { return rows.mean.size; }
  template <class Visit>
  void spans(Visit visit) {
    rows.spans(visit), visit(weight), visit(bias), visit(y);
  }

  template <class Team>
  SHARDIFF_HOST_DEVICE void operator()(Team team, Index row, Shared& /*unused*/) const {
    float* out = y.data + (row * rows.cols);
    if (style == NormStyle::torch) {
      team.each(rows.cols, [&](Index col) { out[col] = weight[col] * rows.at(row, col); });
    } else {
      team.each(rows.cols, [&](Index col) {
        out[col] =
            round_activation(weight[col] * round_activation(rows.at(row, col), dtype), dtype);
      });
    }
    team.each(bias.size, [&](Index col) { out[col] += bias[col]; });
  }
};

// For each row, s1 = sum(dy g) and s2 = sum(dy g h), where h is the normalised input.
struct RowGradientSums {
  static constexpr const char* kName = "row_gradient_sums";
  NormalisedRows rows;
  In weight;
  In dy;
  Out s1;
  Out s2;

  struct Shared {
    float s1[kNormLanes], s2[kNormLanes];
  };
  [[nodiscard]] Index blocks() const { return s1.size; }
  template <class Visit>
  void spans(Visit visit) {
    rows.spans(visit), visit(weight), visit(dy), visit(s1), visit(s2);
  }

  template <class Team>
  SHARDIFF_HOST_DEVICE void operator()(Team team, Index row, Shared& s) const {
    team.each(kNormLanes, [&](Index lane) { s.s1[lane] = s.s2[lane] = 0; });
    deal_to_lanes(team, rows.cols, kNormLanes, 1, [&](Index lane, Index col) {
      const float weighted = dy[(row * rows.cols) + col] * weight[col];
      s.s1[lane] += weighted;
      s.s2[lane] += weighted * rows.at(row, col);
    });
    merge_lanes(team, kNormLanes, false, [&](Index a, Index b) {
      s.s1[a] += s.s1[b];
      s.s2[a] += s.s2[b];
    });
    team.each(1, [&](Index) {
      s1[row] = s.s1[0];
      s2[row] = s.s2[0];
    });
  }
};

// dx = (N g dy - h s2 - s1) (rstd / N), where N is the whole width. An RMS norm has no s1.
struct NormGradInput {
  static constexpr const char* kName = "norm_grad_input";
  NormalisedRows rows;
  In weight;
  In dy;
  In s1;
  In s2;
  Out dx;
  float width;
  bool centred;

  using Shared = NoShared;
  [[nodiscard]] Index blocks() const { return s1.size; }
  template <class Visit>
  void spans(Visit visit) {
    rows.spans(visit), visit(weight), visit(dy), visit(s1), visit(s2), visit(dx);
  }

  template <class Team>
  SHARDIFF_HOST_DEVICE void operator()(Team team, Index row, Shared& /*unused*/) const {
    const float factor = rows.rstd[row] * (1.0F / width);
    const float shift = centred ? s1[row] : 0.0F;
    team.each(rows.cols, [&](Index col) {
      const Index i = (row * rows.cols) + col;
      dx[i] = ((width * weight[col] * dy[i]) - (rows.at(row, col) * s2[row]) - shift) * factor;
    });
  }
};

// Column sums of dy, or of dy h if rows are given, over each block of 32 rows from first to last.
struct ColumnSums {
  static constexpr const char* kName = "column_sums";
  NormalisedRows rows;
  In dy;
  Out sums;  // one row for each block

  using Shared = NoShared;
  [[nodiscard]] Index blocks() const { return sums.size / rows.cols; }
  template <class Visit>
  void spans(Visit visit) {
    rows.spans(visit), visit(dy), visit(sums);
  }

  template <class Team>
  SHARDIFF_HOST_DEVICE void operator()(Team team, Index block, Shared& /*unused*/) const {
    const Index cols = rows.cols;
    float* total = sums.data + (block * cols);
    team.each(cols, [&](Index col) { total[col] = 0; });
    for (Index row = block * kColumnBlockRows;
         row < (block + 1) * kColumnBlockRows && row * cols < dy.size; ++row) {
      if (rows.x.size == 0) {
        team.each(cols, [&](Index col) { total[col] += dy[(row * cols) + col]; });
      } else {
        team.each(cols,
                  [&](Index col) { total[col] += dy[(row * cols) + col] * rows.at(row, col); });
      }
    }
  }
};

// Adds, or for the infinity norm takes the larger. A NaN is never lost.
SHARDIFF_HOST_DEVICE inline float combine_powers(NormType type, float a, float b) {
  if (type != NormType::infinity) return a + b;
  return a > b || a != a ? a
                         : b;  // NOLINT(misc-redundant-expression): a NaN test for both compilers
}

// For each chunk of 65,536, the sum of |x|^p in 512 lanes.
struct ChunkPowers {
  static constexpr const char* kName = "chunk_powers";
  In x;
  Out totals;
  NormType type;
  DType square_dtype;  // fp32 in correct code

  struct Shared {
    float total[kClipLanes];
  };
  [[nodiscard]] Index blocks() const { return totals.size; }
  template <class Visit>
  void spans(Visit visit) {
    visit(x), visit(totals);
  }

  template <class Team>
  SHARDIFF_HOST_DEVICE void operator()(Team team, Index chunk, Shared& s) const {
    const float* values = x.data + (chunk * kClipChunk);
    const Index left = x.size - (chunk * kClipChunk);
    const NormType p = type;
    const DType squares = square_dtype;
    team.each(kClipLanes, [&](Index lane) { s.total[lane] = 0; });
    deal_to_lanes(
        team, left < kClipChunk ? left : kClipChunk, kClipLanes, 1, [&](Index lane, Index i) {
          const float squared = round_activation(values[i] * values[i], squares);
          s.total[lane] =
              combine_powers(p, s.total[lane], p == NormType::two ? squared : fabsf(values[i]));
        });
    merge_lanes(team, kClipLanes, false,
                [&](Index a, Index b) { s.total[a] = combine_powers(p, s.total[a], s.total[b]); });
    team.each(1, [&](Index) { totals[chunk] = s.total[0]; });
  }
};

struct ScaleValues {
  static constexpr const char* kName = "scale_values";
  Out x;
  float factor;

  using Shared = NoShared;
  [[nodiscard]] Index blocks() const { return ceil_div(x.size, kClipChunk); }
  template <class Visit>
  void spans(Visit visit) {
    visit(x);
  }

  template <class Team>
  SHARDIFF_HOST_DEVICE void operator()(Team team, Index chunk, Shared& /*unused*/) const {
    float* values = x.data + (chunk * kClipChunk);
    const Index left = x.size - (chunk * kClipChunk);
    const float by = factor;
    team.each(left < kClipChunk ? left : kClipChunk, [&](Index i) { values[i] *= by; });
  }
};

// A fingerprint of each chunk of 32-bit words, so that results are compared without leaving the
// device. Integer sums have no order to depend on.
struct Fingerprint {
  static constexpr const char* kName = "fingerprint";
  static constexpr int kLanes = 256;
  Span<const std::uint32_t> words;
  Span<std::uint64_t> sums;

  struct Shared {
    std::uint64_t sum[kLanes];
  };
  [[nodiscard]] Index blocks() const { return sums.size; }
  template <class Visit>
  void spans(Visit visit) {
    visit(words), visit(sums);
  }

  template <class Team>
  SHARDIFF_HOST_DEVICE void operator()(Team team, Index chunk, Shared& s) const {
    const Index first = chunk * kClipChunk;
    const Index end = first + kClipChunk < words.size ? first + kClipChunk : words.size;
    team.each(kLanes, [&](Index lane) {
      std::uint64_t sum = 0;
      for (Index i = first + lane; i < end; i += kLanes)
        sum += mix_bits(mix_bits(static_cast<std::uint64_t>(i) + 1) + words[i]);
      s.sum[lane] = sum;
    });
    merge_lanes(team, kLanes, false, [&](Index a, Index b) { s.sum[a] += s.sum[b]; });
    team.each(1, [&](Index) { sums[chunk] = s.sum[0]; });
  }
};

// The arguments of the one kernel that only a device has: dot products on its tensor cores.
struct TensorCoreDots {
  const float* a;
  const float* b;
  float* c;  // replaced by the result
  Index k;
  DType input;
  DType accumulator;
};

using Kernel = std::variant<RowMoments, NormOutput, RowGradientSums, NormGradInput, ColumnSums,
                            ChunkPowers, ScaleValues, Fingerprint>;

void run_on_host(const Kernel& kernel);

}  // namespace shardiff
