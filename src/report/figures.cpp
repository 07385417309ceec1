// The HTML page's charts, as inline SVG.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "chart.hpp"
#include "describe.hpp"
#include "shardiff/numeric/sums.hpp"
#include "shardiff/numeric/tensor.hpp"
#include "shardiff/report/outcome.hpp"
#include "shardiff/report/render.hpp"

namespace shardiff {
namespace {

std::string difference_map(const MapEntry& map, const Shape& shape) {
  const Strings& cells = map.cells;
  if (shape.empty() || element_count(shape) == 0) return "";
  const Index cols = shape.back();
  const Index rows = element_count(shape) / cols;
  Chart chart;
  chart.box(0, 0, 1, 1, "panel");
  const double height = 1 / static_cast<double>(cells.size());
  for (double y = 0; const auto& row : cells) {
    const double width = 1 / static_cast<double>(row.size());
    for (double x = 0; const char level : row) {
      if (level != '0')
        chart.box(x, y, width, height, level == 'x' ? "bad" : "mark",
                  level == 'x' ? 1 : (level - '0') / 9.0);
      x += width;
    }
    y += height;
  }
  const auto share = [](Index part, Index whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  for (const Index cut : map.column_cuts)
    chart.cut(share(cut, cols), -0.04, share(cut, cols), 1.02);
  for (const Index cut : map.row_cuts) chart.cut(0, share(cut, rows), 1.01, share(cut, rows));
  chart.beside(0.03, "row 0");
  if (rows > 1) chart.beside(0.97, std::to_string(rows - 1));
  chart.below(0, "start", "column 0");
  chart.below(1, "end", std::to_string(cols - 1));
  return chart.figure(
      fmt::format("Where the sides differ. Full colour is {} rms, red is NaN or infinity, and "
                  "dashes are shard boundaries.",
                  short_number(map.largest, 2)));
}

std::string ulp_histogram(const std::vector<UlpBucket>& buckets) {
  double tallest = 1;
  for (const auto& bucket : buckets) tallest = std::max(tallest, static_cast<double>(bucket.count));
  const double width = 1 / std::max(8.0, static_cast<double>(buckets.size()));
  Chart chart;
  chart.box(0, 0, 1, 1, "panel");
  for (std::size_t i = 0; i < buckets.size(); ++i) {
    const double height = std::log1p(static_cast<double>(buckets[i].count)) / std::log1p(tallest);
    const double x = static_cast<double>(i) * width;
    const auto top = static_cast<double>(buckets[i].up_to);
    chart.box(x + (0.1 * width), 1 - height, 0.8 * width, height, "mark");
    if (i % ((buckets.size() / 11) + 1) == 0)
      chart.below(x + (width / 2), "middle",
                  top < 1000 ? fmt::format("{}", top) : fmt::format("2^{:.0f}", std::log2(top)));
  }
  chart.beside(0.03, fmt::format("{:.0f}", tallest));
  chart.beside(0.97, "0");
  return chart.figure(
      "Differing elements (log scale), by their distance in ULPs: up to the number below each "
      "bar.");
}

std::string error_against_time(const StudiedGemm& gemm) {
  double slowest = 0;
  double worst = 1;
  for (const auto& group : gemm.classes) {
    slowest = std::max(slowest, group.best_us.value_or(0));
    worst = std::max(worst, std::min(group.rms_sigmas, 10.0));
  }
  Chart chart;
  chart.box(0, 0, 1, 1, "panel");
  for (double place = 0; const auto& group : gemm.classes) {
    const double x = slowest > 0 ? 0.97 * group.best_us.value_or(0) / slowest
                                 : ++place / static_cast<double>(gemm.classes.size() + 1);
    const double y = 1 - (0.95 * std::min(group.rms_sigmas, worst) / worst);
    chart.dot(x, y, 3.5, group.problems.empty() ? "mark" : "bad", listed(group.algorithms, 3));
    if (std::ranges::count(group.algorithms, gemm.chosen) > 0)
      chart.dot(x, y, 7, "ring", "the default");
  }
  chart.beside(0.05, fmt::format("{:.2g} sigma", worst));
  chart.beside(0.97, "0");
  chart.below(0, "start", slowest > 0 ? "0" : "simulated: no timings");
  if (slowest > 0) chart.below(0.97, "end", fmt::format("{:.0f} us", slowest));
  return chart.figure(
      fmt::format("{}, {}: each class's error against its best time. The default is ringed.",
                  gemm.pass, gemm.side));
}

std::string sweep_grid(const GridEntry& grid) {
  std::string text =
      fmt::format("<h2>Worst verdict, by {} and {}</h2><div class=\"scroll\"><table><tr><th></th>",
                  html_escaped(grid.row_axis), html_escaped(grid.column_axis));
  for (const auto& column : grid.columns) text += fmt::format("<th>{}</th>", html_escaped(column));
  for (const auto& [row, cells] : grid.cells) {
    text += fmt::format("</tr>\n<tr><th>{}</th>", html_escaped(row));
    for (const auto& column : grid.columns) {
      const auto worst = value_in(cells, column);
      const std::string verdict = worst ? word_for(*worst) : "";
      const std::string_view style = tone_of(verdict) == Tone::bad ? "bad" : "good";
      text +=
          fmt::format("<td class=\"{}\">{} {}</td>", tone_of(verdict) == Tone::neutral ? "" : style,
                      verdict == "identical" ? "&#9633;" : "&#9632;", html_escaped(verdict));
    }
  }
  return text + "</tr></table></div>\n";
}

}  // namespace

std::string html_figures(const Report& report) {
  constexpr int kMostTensors = 24;
  const auto* sweep = report.as<SweepBody>();
  std::string text = sweep && sweep->grid ? sweep_grid(*sweep->grid) : "";
  const auto* judged = report.as<JudgedBody>();
  const bool is_step = judged != nullptr && judged->step;
  if (judged != nullptr && judged->step)
    text += step_figures(*judged->step, judged->source.value_or(std::vector<SourceEntry>{}));
  int shown = 0;
  for (const Tone tone : {Tone::bad, Tone::good}) {
    if (is_step && tone == Tone::good) break;
    for (const TensorEntry* tensor : report.tensors()) {
      if (!tensor->map || !tensor->bitwise || tone_of(tensor->verdict) != tone ||
          ++shown > kMostTensors)
        continue;
      text += fmt::format("<h2>{}</h2><div class=\"figures\">{}{}</div>\n",
                          html_escaped(tensor->name), difference_map(*tensor->map, tensor->shape),
                          ulp_histogram(tensor->bitwise->ulp_histogram));
    }
  }
  std::string charts;
  if (const auto* algorithms = report.as<AlgorithmsBody>()) {
    for (const auto& gemm : algorithms->gemms)
      charts += gemm.classes.empty() ? "" : error_against_time(gemm);
  }
  return charts.empty()
             ? text
             : fmt::format("{}<h2>Algorithms</h2><div class=\"figures\">{}</div>\n", text, charts);
}

}  // namespace shardiff
