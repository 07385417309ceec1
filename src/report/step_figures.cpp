// The HTML page's charts of a training step.
#include <algorithm>
#include <cmath>

#include "chart.hpp"
#include "describe.hpp"

namespace shardiff {
namespace {

// From fp64's rounding up to results that have nothing in common. Zero lies on the floor.
constexpr double kLeastExponent = -16;
constexpr double kGreatestExponent = 1;

double height_of(double difference) {
  const double exponent = std::isnan(difference) ? kGreatestExponent : std::log10(difference);
  return (kGreatestExponent - std::clamp(exponent, kLeastExponent, kGreatestExponent)) /
         (kGreatestExponent - kLeastExponent);
}

// That of the smallest module around it. With none, as for an embedding's gradient, the last.
std::vector<DepthPoint>::iterator point_near(std::vector<DepthPoint>& points,
                                             const std::string& name) {
  return std::ranges::max_element(
             points.rbegin(), points.rend(), {},
             [&](const DepthPoint& point) {
               const std::string module = point.tensor.substr(0, point.tensor.rfind('/'));
               return is_inside(name.substr(0, name.rfind('/')), module) ? std::ssize(module) : 0;
             })
             .base() -
         1;
}

// The end of the module's name, which says the most.
std::string axis_name(const std::string& tensor) {
  constexpr std::size_t kLongest = 30;
  std::string name = tensor.substr(0, tensor.rfind('/'));
  while (name.size() > kLongest && name.find('.', 1) != std::string::npos)
    name.erase(0, name.find('.', 1) + 1);
  return name;
}

// Evenly spread, with the fault's own among them.
void name_modules(Chart& chart, const std::vector<DepthPoint>& points,
                  std::optional<std::size_t> fault) {
  constexpr std::size_t kMostNames = 16;
  const std::size_t stride = ((points.size() - 1) / kMostNames) + 1;
  for (std::size_t i = fault.value_or(0) % stride; i < points.size(); i += stride)
    chart.slanted((static_cast<double>(i) + 0.5) / static_cast<double>(points.size()),
                  axis_name(points[i].tensor), i == fault);
}

std::string depth_chart(const StepEntry& step, StepPass pass, const std::string& line_of_code) {
  std::vector<DepthPoint> points;
  std::ranges::copy_if(step.depth, std::back_inserter(points),
                       [&](const DepthPoint& point) { return point.pass == pass; });
  if (points.empty()) return "";
  const auto x_of = [&](std::size_t i) {
    return (static_cast<double>(i) + 0.5) / static_cast<double>(points.size());
  };
  Chart chart;
  chart.box(0, 0, 1, 1, "panel");
  for (int exponent = 0; exponent > kLeastExponent; exponent -= 4) {
    const double y = height_of(std::pow(10, exponent));
    chart.line({{0, y}, {1, y}}, "grid");
    chart.beside(y, exponent == 0 ? "1" : fmt::format("1e{}", exponent));
  }
  chart.beside(1, "0");
  for (const auto& [member, style] :
       {std::pair{&DepthPoint::real, "real"}, {&DepthPoint::twins, "twins"}}) {
    std::vector<std::array<double, 2>> line;
    for (std::size_t i = 0; i < points.size(); ++i) {
      if (const auto difference = points[i].*member)
        line.push_back({x_of(i), height_of(*difference)});
    }
    chart.line(line, style);
    for (std::size_t i = 0; i < line.size(); ++i)
      chart.dot(line[i][0], line[i][1], points.size() > 60 ? 1.2 : 2, style,
                fmt::format("{}: {}", points[i].tensor, short_number(points[i].*member, 2)));
  }
  // The curves have no parameters, so each gradient that is wrong gets a mark at its module.
  for (const EndResult& result : step.results) {
    if (pass != StepPass::backward || result.kind != ResultKind::gradient ||
        !is_fault(result.verdict) || !step.fault || result.step != step.fault->step)
      continue;
    chart.dot(x_of(point_near(points, result.name) - points.begin()), height_of(result.difference),
              2.5, "fault",
              fmt::format("{}.grad: {}", result.name, short_number(result.difference, 2)));
  }
  // A parameter's own fault is marked at its module.
  auto fault = points.end();
  if (const auto& place = step.fault;
      place && (place->pass == StepPass::start ? StepPass::forward : place->pass) == pass) {
    fault = std::ranges::find(points, place->tensor, &DepthPoint::tensor);
    if (fault == points.end())
      fault = place->module == shown_name(Place{Place::Kind::loss})
                  ? points.begin()
                  : point_near(points, place->tensor);
  }
  if (step.fault && fault != points.end()) {
    const double x = x_of(fault - points.begin());
    chart.line({{x, 0}, {x, 1}}, "fault");
    // The curves have no parameters, so they stay flat at such a fault.
    const auto size = fault->tensor == step.fault->tensor ? std::nullopt : step.fault->difference;
    if (size)
      chart.dot(x, height_of(*size), 4, "fault",
                fmt::format("{}: {}", step.fault->tensor, short_number(size, 2)));
    const bool is_gradient = size && step.fault->tensor.ends_with(".grad");
    chart.label(x, -0.06, x < 0.5 ? "start" : "end",
                (is_gradient ? "first fault, in a weight's gradient" : "first fault") +
                    (line_of_code.empty() ? "" : ", at " + line_of_code));
  }
  name_modules(
      chart, points,
      fault == points.end() ? std::nullopt : std::optional<std::size_t>(fault - points.begin()));
  return chart.figure(fmt::format("The {} pass, module by module.", word_for(pass)));
}

std::string fault_chart(const FaultMap& map) {
  constexpr double kStripHeight = 18;
  if (map.strips.empty() || map.labels.size() != map.strips.size()) return "";
  const auto count = static_cast<double>(map.strips.size());
  Chart chart(kStripHeight * count);
  for (std::size_t i = 0; i < map.strips.size(); ++i) {
    const std::string& strip = map.strips[i];
    const double y = static_cast<double>(i) / count;
    const auto cells = static_cast<double>(strip.size());
    for (std::size_t first = 0, end = 0; first < strip.size(); first = end) {
      end = std::min(strip.find_first_not_of(strip[first], first), strip.size());
      if (strip[first] == '.') continue;
      const double x = static_cast<double>(first) / cells;
      const double width = static_cast<double>(end - first) / cells;
      chart.box(x, y, width, 0.85 / count, "held");
      if (strip[first] != '0')
        chart.box(x, y, width, 0.85 / count, "bad", 0.4 + (0.6 * (strip[first] - '0') / 9));
    }
    chart.beside(y + (0.42 / count), map.labels[i]);
  }
  chart.below(0, "start", "0");
  chart.below(1, "end", std::to_string(map.extent - 1));
  return chart.figure(fmt::format("By {}. Red is wrong, and grey is right or unused.", map.axis));
}

}  // namespace

std::string step_figures(const StepEntry& step, const std::vector<SourceEntry>& source) {
  const std::string line =
      source.empty()
          ? ""
          : fmt::format("{}:{}", split(source.front().file, '/').back(), source.front().line);
  std::string text;
  if (!step.depth.empty())
    text += fmt::format(
        "<h2>Difference against depth</h2><p>How far apart the two runs are, relative to each "
        "tensor's size: <b class=\"real\">real values</b>{}.</p><div "
        "class=\"figures\">{}{}</div>\n",
        step.twins ? " and <b class=\"twins\">fp64 twins</b> (dashed). A jump in the real values "
                     "alone is only rounding. A red dot is a weight's gradient that is wrong"
                   : "",
        depth_chart(step, StepPass::forward, line), depth_chart(step, StepPass::backward, line));
  if (!step.fault || step.fault->maps.empty()) return text;
  text += fmt::format("<h2>Where {} is wrong</h2><div class=\"figures\">",
                      html_escaped(step.fault->tensor));
  for (const auto& map : step.fault->maps) text += fault_chart(map);
  return text + "</div>\n";
}

}  // namespace shardiff
