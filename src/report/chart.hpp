#pragma once

#include <fmt/format.h>

#include <array>

#include "shardiff/report/render.hpp"

// One chart of the HTML page, as inline SVG.
namespace shardiff {

class Chart {
 public:
  static constexpr double kLeft = 68;
  static constexpr double kTop = 14;
  static constexpr double kWidth = 400;
  static constexpr double kUsualHeight = 144;

  explicit Chart(double height = kUsualHeight) : height_(height) {}

  // Positions run from 0 to 1 across the plot, and down it.
  void box(double x, double y, double width, double height, std::string_view style,
           double opacity = 1) {
    svg_ += fmt::format(
        R"(<rect class="{}" x="{:.2f}" y="{:.2f}" width="{:.2f}" height="{:.2f}" opacity="{:.2f}" shape-rendering="crispEdges"/>)",
        style, kLeft + (x * kWidth), kTop + (y * height_), width * kWidth, height * height_,
        opacity);
  }
  void cut(double x1, double y1, double x2, double y2) {
    svg_ += fmt::format(R"(<path class="cut" d="M{:.1f} {:.1f}L{:.1f} {:.1f}"/>)",
                        kLeft + (x1 * kWidth), kTop + (y1 * height_), kLeft + (x2 * kWidth),
                        kTop + (y2 * height_));
  }
  void line(const std::vector<std::array<double, 2>>& points, std::string_view style) {
    svg_ += fmt::format(R"(<polyline class="{}" points=")", style);
    for (const auto& [x, y] : points)
      svg_ += fmt::format("{:.1f},{:.1f} ", kLeft + (x * kWidth), kTop + (y * height_));
    svg_ += "\"/>";
  }
  void dot(double x, double y, double radius, std::string_view style, const std::string& hint) {
    svg_ += fmt::format(
        R"(<circle class="{}" cx="{:.1f}" cy="{:.1f}" r="{}"><title>{}</title></circle>)", style,
        kLeft + (x * kWidth), kTop + (y * height_), radius, html_escaped(hint));
  }
  void label(double x, double y, std::string_view anchor, const std::string& text) {
    svg_ += fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)",
                        kLeft + (x * kWidth), kTop + (y * height_) + 4, anchor, html_escaped(text));
  }
  void below(double x, std::string_view anchor, const std::string& text) {
    label(x, 1 + (12 / height_), anchor, text);
  }
  // A long name below the plot.
  void slanted(double x, const std::string& text, bool is_marked) {
    below_ = 112;
    svg_ += fmt::format(
        R"svg(<text transform="translate({:.1f} {:.1f}) rotate(-50)" text-anchor="end" style="font-size:8px{}">{}</text>)svg",
        kLeft + (x * kWidth) + 2, kTop + height_ + 7, is_marked ? ";font-weight:bold" : "",
        html_escaped(text));
  }
  void beside(double y, const std::string& text) { label(-0.012, y, "end", text); }

  [[nodiscard]] std::string figure(const std::string& caption) const {
    return fmt::format(
        "<figure><svg viewBox=\"0 0 476 {2:.0f}\" role=\"img\" "
        "aria-label=\"{0}\">{1}</svg><figcaption>{0}</figcaption></figure>\n",
        html_escaped(caption), svg_, kTop + height_ + below_);
  }

 private:
  double height_;
  double below_ = 22;
  std::string svg_;
};

// The difference against depth, and the maps of the first faulty tensor.
[[nodiscard]] std::string step_figures(const StepEntry& step,
                                       const std::vector<SourceEntry>& source);

}  // namespace shardiff
