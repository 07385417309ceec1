#include "location.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

namespace shardiff {
namespace {

constexpr std::size_t kRunsKept = 8;

std::vector<Range> runs_of(const std::vector<bool>& flags) {
  std::vector<Range> runs;
  for (Index i = 0; i < std::ssize(flags) && runs.size() <= kRunsKept; ++i) {
    if (!flags[i]) continue;
    if (runs.empty() || runs.back().end() != i) runs.push_back({i, 0});
    ++runs.back().size;
  }
  return runs;
}

std::string runs_text(const std::vector<Range>& runs, const std::vector<bool>& flags,
                      std::string_view noun) {
  const Index count = std::ranges::count(flags, true);
  if (count == std::ssize(flags)) return fmt::format("every {}", noun);
  if (runs.size() > 4) return fmt::format("{} of {} {}s", count, flags.size(), noun);
  Strings parts;
  for (const Range run : runs)
    parts.push_back(run.size == 1 ? std::to_string(run.begin)
                                  : fmt::format("{}-{}", run.begin, run.end() - 1));
  return fmt::format("{}{} {}", noun, count == 1 ? "" : "s", joined(parts, ", "));
}

// Whether each position along the sharded dimension, or each flat element, holds an outlier.
std::function<bool(Range)> outlier_test(const Outliers& outliers, const Joined& held,
                                        const Shape& shape) {
  const auto any = [](const std::vector<bool>& flags, Range range) {
    return std::any_of(flags.begin() + range.begin, flags.begin() + range.end(), std::identity{});
  };
  const bool flattened = shape != held.tensor().shape();
  if (flattened || held.placement.dim + 1 == std::ssize(shape)) {
    const bool rows_of_flat = flattened && held.is(Placement::Kind::shard);
    const Index step =
        rows_of_flat && held.placement.dim == 0 ? stride_of(held.tensor().shape(), 0) : 1;
    return [&outliers, any, step](Range range) {
      return any(outliers.cols, {range.begin * step, range.size * step});
    };
  }
  if (held.is(Placement::Kind::flat)) {
    return [&outliers, any, cols = shape.back()](Range range) {
      return any(outliers.rows,
                 {range.begin / cols, ceil_div(range.end(), cols) - (range.begin / cols)});
    };
  }
  const Index step = stride_of(shape, held.placement.dim) / shape.back();
  return [&outliers, step, extent = shape[held.placement.dim]](Range range) {
    for (Index row = 0; row < std::ssize(outliers.rows); ++row) {
      if (const Index along = row / step % extent;
          outliers.rows[row] && along >= range.begin && along < range.end())
        return true;
    }
    return false;
  };
}

std::string pattern_of(const Location& location, const Outliers& outliers, const Joined& held) {
  const auto tail = [](const std::vector<Range>& runs, const std::vector<bool>& flags) {
    const Index extent = std::ssize(flags);
    return runs.size() == 1 && runs[0].end() == extent && runs[0].begin > 0 &&
           runs[0].begin % 8 == 0 && runs[0].size < (runs[0].begin & -runs[0].begin);
  };
  if (tail(location.cols, outliers.cols)) return "the last, partial tile of columns";
  if (tail(location.rows, outliers.rows)) return "the last, partial tile of rows";
  const auto& along =
      held.placement.dim + 1 == held.tensor().dimensions() ? location.cols : location.rows;
  const auto at_edge = [&](Range run) {
    return run.size <= 2 && std::ranges::any_of(held.chunks, [&](const Chunk& p) {
             return held.range_of(p).size > 4 &&
                    (held.range_of(p).begin == run.begin || held.range_of(p).end() == run.end());
           });
  };
  if (location.elements > 1 && held.is(Placement::Kind::shard) &&
      std::ranges::all_of(along, at_edge))
    return "at the edge of a shard";
  const auto aligned = [](const std::vector<Range>& runs) {
    return runs.size() == 1 && runs[0].size >= 4 && runs[0].begin % runs[0].size == 0;
  };
  const bool partial =
      std::ranges::count(outliers.rows, false) > 0 && std::ranges::count(outliers.cols, false) > 0;
  if (partial && aligned(location.rows) && aligned(location.cols))
    return fmt::format("one {} x {} tile", location.rows[0].size, location.cols[0].size);
  return "";
}

}  // namespace

Location locate(const Outliers& outliers, const Joined& held, Index copy_rank, const Shape& shape) {
  Location location{outliers.count, {}, runs_of(outliers.rows), runs_of(outliers.cols), ""};
  if (outliers.count == 0) {
    location.text = "no element stands out, but together they are too far off";
    return location;
  }
  if (held.is(Placement::Kind::shard) || held.is(Placement::Kind::flat)) {
    const auto holds_outlier = outlier_test(outliers, held, shape);
    for (const auto& piece : held.chunks) {
      if (held.range_of(piece).size > 0 && holds_outlier(held.range_of(piece)))
        location.ranks.push_back(piece.rank);
    }
  } else if (!held.replicas_agree()) {
    location.ranks.push_back(copy_rank);
  }
  Strings parts;
  if (outliers.rows.size() > 1) parts.push_back(runs_text(location.rows, outliers.rows, "row"));
  if (outliers.cols.size() > 1) parts.push_back(runs_text(location.cols, outliers.cols, "column"));
  if (held.chunks.size() > 1 && !location.ranks.empty() &&
      location.ranks.size() < held.chunks.size()) {
    parts.push_back(fmt::format("on rank{} {}", location.ranks.size() == 1 ? "" : "s",
                                fmt::join(location.ranks, ", ")));
  }
  if (const std::string pattern = pattern_of(location, outliers, held); !pattern.empty())
    parts.push_back(pattern);
  location.text =
      counted(outliers.count, "element") + (parts.empty() ? "" : ": " + joined(parts, "; "));
  location.rows.resize(std::min(location.rows.size(), kRunsKept));
  location.cols.resize(std::min(location.cols.size(), kRunsKept));
  return location;
}

}  // namespace shardiff
