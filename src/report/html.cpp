#include <fmt/format.h>

#include <array>

#include "shardiff/report/document.hpp"
#include "shardiff/report/outcome.hpp"
#include "shardiff/report/render.hpp"

namespace shardiff {
namespace {

constexpr std::string_view kStyle = R"css(
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --faint: #5b6570; --line: #d5dae0;
  --panel: #f4f6f8; --good: #19703a; --bad: #bf2a2a; --mark: #1f63c4; --twin: #a85a00; }
@media (prefers-color-scheme: dark) { :root { --page: #14181d; --ink: #e4e8ec; --faint: #9aa4af;
  --line: #363e47; --panel: #1e242b; --good: #5fcb85; --bad: #ff8078; --mark: #6aaaff;
  --twin: #f0b050; } }
body { background: var(--page); color: var(--ink); font: 15px/1.5 system-ui, sans-serif;
  max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word; }
h1 { font-size: 1.05rem; font-weight: 500; color: var(--faint); white-space: pre-wrap; }
h2, summary { font-size: 1rem; font-weight: 600; margin: 1.4rem 0 .4rem; }
.verdict { font-size: 1.15rem; } .verdict b { text-transform: uppercase; margin-right: .5rem; }
.good { color: var(--good); } .bad { color: var(--bad); }
dl { display: grid; grid-template-columns: max-content minmax(0, 1fr); gap: .4rem 1.2rem; }
dt { font-weight: 600; } dd { margin: 0; }
code, pre { font: 13px/1.5 ui-monospace, monospace; background: var(--panel); border-radius: 4px;
  padding: .15rem .35rem; white-space: pre-wrap; } pre { padding: .6rem; }
.scroll { overflow-x: auto; margin: 1rem 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; padding: .25rem 1.2rem .25rem 0; border-bottom: 1px solid var(--line); }
th { color: var(--faint); font-weight: 500; }
.figures { display: flex; flex-wrap: wrap; gap: 1rem 2rem; }
figure { margin: 0; width: 29rem; max-width: 100%; } figcaption { color: var(--faint); font-size: .85rem; }
svg { width: 100%; height: auto; } svg text { fill: var(--faint); font-size: 11px; }
svg .panel { fill: var(--panel); } svg .mark { fill: var(--mark); } svg .bad { fill: var(--bad); }
svg .good { fill: var(--good); } svg .cut { stroke: var(--ink); stroke-dasharray: 4 3; }
svg .ring { fill: none; stroke: var(--ink); } svg .held { fill: var(--line); }
.real { color: var(--mark); } .twins { color: var(--twin); } .grid { color: var(--line); }
.fault { color: var(--bad); } circle.real, circle.twins, circle.fault { fill: currentColor; }
polyline { fill: none; stroke: currentColor; stroke-width: 1.3; } polyline.twins { stroke-dasharray: 4 2; }
)css";

std::string_view tone_class(std::string_view verdict) {
  constexpr std::array<std::string_view, 3> kClasses{" class=\"good\"", " class=\"bad\"", ""};
  return kClasses[static_cast<std::size_t>(tone_of(verdict))];
}

std::string html_table(const Table& table) {
  std::string text = "<div class=\"scroll\"><table><tr>";
  for (const auto& cell : table.header) text += fmt::format("<th>{}</th>", html_escaped(cell));
  for (const auto& row : table.rows) {
    text += "</tr>\n<tr>";
    for (const auto& cell : row)
      text += fmt::format("<td{}>{}</td>", &cell == row.data() ? "" : tone_class(cell),
                          html_escaped(cell));
  }
  return text + "</tr></table></div>\n";
}

}  // namespace

std::string html_escaped(std::string_view text) {
  std::string result;
  for (const char c : printable(text)) {
    result += std::string_view("&<>\"'").find(c) == std::string_view::npos
                  ? std::string(1, c)
                  : fmt::format("&#{};", int{c});
  }
  return result;
}

std::string render_html(const Document& document, const Report& report) {
  std::string text = fmt::format(
      "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
      "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
      "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src "
      "'unsafe-inline'\">\n"
      "<title>shardiff: {0}</title><style>{1}</style></head><body>\n<h1>{0}</h1>\n<p "
      "class=\"verdict\"><b{2}>{3}</b> {4}</p>\n<dl>\n",
      html_escaped(document.title), kStyle, tone_class(document.verdict),
      html_escaped(document.verdict), html_escaped(document.summary));
  for (const auto& [label, body, code] : document.statements) {
    text += fmt::format("<dt>{}</dt><dd>{}{}{}</dd>\n", html_escaped(label), code ? "<code>" : "",
                        html_escaped(body), code ? "</code>" : "");
  }
  text += "</dl>\n";
  for (const auto& table : document.tables) {
    if (!table.detail)
      text += (table.title.empty() ? "" : fmt::format("<h2>{}</h2>", html_escaped(table.title))) +
              html_table(table);
  }
  text += fmt::format("{}<h2>To reproduce</h2><pre>{}</pre>\n", html_figures(report),
                      html_escaped(document.command));
  for (const auto& table : document.tables) {
    if (table.detail)
      text += fmt::format("<details><summary>{}</summary>{}</details>\n", html_escaped(table.title),
                          html_table(table));
  }
  return text + "</body></html>\n";
}

}  // namespace shardiff
