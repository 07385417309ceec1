// The HTML page's charts, as inline SVG.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "shardiff/numeric/sums.hpp"
#include "shardiff/numeric/tensor.hpp"
#include "shardiff/report/describe.hpp"
#include "shardiff/report/outcome.hpp"
#include "shardiff/report/render.hpp"

namespace shardiff {
namespace {

class Chart {
 public:
  static constexpr double kLeft = 56;
  static constexpr double kTop = 14;
  static constexpr double kWidth = 400;
  static constexpr double kHeight = 144;

  // Positions run from 0 to 1 across the plot, and down it.
  void box(double x, double y, double width, double height, std::string_view style,
           double opacity = 1) {
    svg_ += fmt::format(
        R"(<rect class="{}" x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}" opacity="{:.2f}" shape-rendering="crispEdges"/>)",
        style, kLeft + (x * kWidth), kTop + (y * kHeight), width * kWidth, height * kHeight,
        opacity);
  }
  void cut(double x1, double y1, double x2, double y2) {
    svg_ += fmt::format(R"(<path class="cut" d="M{:.1f} {:.1f}L{:.1f} {:.1f}"/>)",
                        kLeft + (x1 * kWidth), kTop + (y1 * kHeight), kLeft + (x2 * kWidth),
                        kTop + (y2 * kHeight));
  }
  void dot(double x, double y, double radius, std::string_view style, const std::string& hint) {
    svg_ += fmt::format(
        R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="{}"><title>{}</title></circle>)", style,
        kLeft + (x * kWidth), kTop + (y * kHeight), radius, html_escaped(hint));
  }
  void label(double x, double y, std::string_view anchor, const std::string& text) {
    svg_ += fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)",
                        kLeft + (x * kWidth), kTop + (y * kHeight) + 4, anchor, html_escaped(text));
  }
  void below(double x, std::string_view anchor, const std::string& text) {
    label(x, 1.08, anchor, text);
  }
  void beside(double y, const std::string& text) { label(-0.012, y, "end", text); }

  [[nodiscard]] std::string figure(const std::string& caption) const {
    return fmt::format(
        "<figure><svg viewBox=\"0 0 464 180\" role=\"img\" "
        "aria-label=\"{0}\">{1}</svg><figcaption>{0}</figcaption></figure>\n",
        html_escaped(caption), svg_);
  }

 private:
  std::string svg_;
};

std::string difference_map(const Json& tensor) {
  const Json& map = tensor.at("map");
  const Shape shape = tensor.at("shape");
  const Strings cells = strings_of(map.at("cells"));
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
  for (const double cut : map.at("column_cuts"))
    chart.cut(cut / static_cast<double>(cols), -0.04, cut / static_cast<double>(cols), 1.02);
  for (const double cut : map.at("row_cuts"))
    chart.cut(0, cut / static_cast<double>(rows), 1.01, cut / static_cast<double>(rows));
  chart.beside(0.03, "row 0");
  if (rows > 1) chart.beside(0.97, std::to_string(rows - 1));
  chart.below(0, "start", "column 0");
  chart.below(1, "end", std::to_string(cols - 1));
  return chart.figure(
      fmt::format("Where the sides differ. Full colour is {} rms, red is NaN or infinity, and "
                  "dashes are shard boundaries.",
                  short_number(map.at("largest"), 2)));
}

std::string ulp_histogram(const Json& buckets) {
  double tallest = 1;
  for (const auto& bucket : buckets) tallest = std::max(tallest, bucket.at("count").get<double>());
  const double width = 1 / std::max(8.0, static_cast<double>(buckets.size()));
  Chart chart;
  chart.box(0, 0, 1, 1, "panel");
  for (std::size_t i = 0; i < buckets.size(); ++i) {
    const double height = std::log1p(buckets[i].at("count").get<double>()) / std::log1p(tallest);
    const double x = static_cast<double>(i) * width;
    const double top = buckets[i].at("up_to");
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

std::string error_against_time(const Json& gemm) {
  double slowest = 0;
  double worst = 1;
  for (const auto& group : gemm.at("classes")) {
    if (!group.at("best_us").is_null())
      slowest = std::max(slowest, number_from(group.at("best_us")));
    worst = std::max(worst, std::min(number_from(group.at("rms_sigmas")), 10.0));
  }
  Chart chart;
  chart.box(0, 0, 1, 1, "panel");
  for (double place = 0; const auto& group : gemm.at("classes")) {
    const double x = slowest > 0 ? 0.97 * number_from(group.at("best_us")) / slowest
                                 : ++place / static_cast<double>(gemm.at("classes").size() + 1);
    const double y = 1 - (0.95 * std::min(number_from(group.at("rms_sigmas")), worst) / worst);
    chart.dot(x, y, 3.5, group.at("problems").empty() ? "mark" : "bad",
              listed(strings_of(group.at("algorithms")), 3));
    if (std::ranges::count(group.at("algorithms"), gemm.at("chosen")) > 0)
      chart.dot(x, y, 7, "ring", "the default");
  }
  chart.beside(0.05, fmt::format("{:.2g} sigma", worst));
  chart.beside(0.97, "0");
  chart.below(0, "start", slowest > 0 ? "0" : "simulated: no timings");
  if (slowest > 0) chart.below(0.97, "end", fmt::format("{:.0f} us", slowest));
  return chart.figure(
      fmt::format("{}, {}: each class's error against its best time. The default is ringed.",
                  plain_text(gemm.at("pass")), plain_text(gemm.at("side"))));
}

std::string sweep_grid(const Json& grid) {
  std::string text =
      fmt::format("<h2>Worst verdict, by {} and {}</h2><div class=\"scroll\"><table><tr><th></th>",
                  html_escaped(plain_text(grid.at("row_axis"))),
                  html_escaped(plain_text(grid.at("column_axis"))));
  for (const auto& column : strings_of(grid.at("columns")))
    text += fmt::format("<th>{}</th>", html_escaped(column));
  for (const auto& [row, cells] : grid.at("cells").items()) {
    text += fmt::format("</tr>\n<tr><th>{}</th>", html_escaped(row));
    for (const auto& column : strings_of(grid.at("columns"))) {
      const std::string verdict = cells.value(column, "");
      const std::string_view style = tone_of(verdict) == Tone::bad ? "bad" : "good";
      text +=
          fmt::format("<td class=\"{}\">{} {}</td>", tone_of(verdict) == Tone::neutral ? "" : style,
                      verdict == "identical" ? "&#9633;" : "&#9632;", html_escaped(verdict));
    }
  }
  return text + "</tr></table></div>\n";
}

}  // namespace

std::string html_figures(const Json& report) {
  constexpr int kMostTensors = 24;
  std::string text = report.contains("grid") ? sweep_grid(report.at("grid")) : "";
  int shown = 0;
  for (const Tone tone : {Tone::bad, Tone::good}) {
    for (const auto& tensor : report.value("tensors", Json::array())) {
      if (!tensor.contains("map") || tone_of(plain_text(tensor.at("verdict"))) != tone ||
          ++shown > kMostTensors)
        continue;
      text += fmt::format("<h2>{}</h2><div class=\"figures\">{}{}</div>\n",
                          html_escaped(plain_text(tensor.at("name"))), difference_map(tensor),
                          ulp_histogram(tensor.at("bitwise").at("ulp_histogram")));
    }
  }
  std::string charts;
  for (const auto& gemm : report.value("gemms", Json::array()))
    charts += gemm.value("classes", Json::array()).empty() ? "" : error_against_time(gemm);
  return charts.empty()
             ? text
             : fmt::format("{}<h2>Algorithms</h2><div class=\"figures\">{}</div>\n", text, charts);
}

}  // namespace shardiff
