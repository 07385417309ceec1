#pragma once

#include <string>

#include "shardiff/config/vocabulary.hpp"
#include "shardiff/report/document.hpp"
#include "shardiff/report/report.hpp"

// A printer for each format.
namespace shardiff {

enum class ReportFormat : std::uint8_t { text, markdown, html, csv };
template <>
inline Strings spellings<ReportFormat>() {
  return {"text", "markdown", "html", "csv"};
}

[[nodiscard]] std::string render_text(const Document& document, bool colour);
[[nodiscard]] std::string render_markdown(const Document& document);
[[nodiscard]] std::string render_html(const Document& document, const Report& report);
// The first table.
[[nodiscard]] std::string render_csv(const Document& document);
[[nodiscard]] std::string render(const Report& report, ReportFormat format, bool colour);

[[nodiscard]] std::string html_escaped(std::string_view text);
[[nodiscard]] std::string html_figures(const Report& report);

// A number, a percentage or a dash.
[[nodiscard]] bool is_figure(const std::string& cell);

}  // namespace shardiff
