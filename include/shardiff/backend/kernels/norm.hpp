#pragma once

#include "shardiff/backend/kernels/styles.hpp"
#include "shardiff/backend/kernels/team.hpp"
#include "shardiff/numeric/rounding.hpp"

// The kernels of layer norm and RMS norm, forward and backward.
namespace shardiff {

inline constexpr int kNormLanes = 128;

inline constexpr Index kColumnBlockRows = 32;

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

}  // namespace shardiff
