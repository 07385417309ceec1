#include "shardiff/report/render.hpp"

#include <fmt/format.h>

#include "shardiff/report/document.hpp"

namespace shardiff {

std::string render(const Json& report, ReportFormat format, bool colour) {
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

std::string printable(std::string_view text) {
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    auto byte = static_cast<unsigned char>(text[i]);
    const bool c1_control =
        byte == 0xc2 && i + 1 < text.size() && static_cast<unsigned char>(text[i + 1]) < 0xa0;
    if (c1_control) byte = static_cast<unsigned char>(text[++i]);
    result += c1_control || byte < 0x20 || byte == 0x7f ? fmt::format("\\x{:02x}", byte)
                                                        : std::string(1, text[i]);
  }
  return result;
}

bool is_figure(const std::string& cell) {
  return cell == "-" ||
         (cell.find(' ') == std::string::npos && to_real(cell.substr(0, cell.find('%'))));
}

}  // namespace shardiff
