#include "shardiff/report/render.hpp"

#include "shardiff/report/document.hpp"

namespace shardiff {

std::string render(const Report& report, ReportFormat format, bool colour) {
  const Document document = describe(report);
  switch (format) {
    case ReportFormat::markdown:
      return render_markdown(document);
    case ReportFormat::html:
      return render_html(document, report);
    case ReportFormat::csv:
      return render_csv(document);
    default:
      return render_text(document, colour);
  }
}

bool is_figure(const std::string& cell) {
  return cell == "-" ||
         (cell.find(' ') == std::string::npos && to_real(cell.substr(0, cell.find('%'))));
}

}  // namespace shardiff
