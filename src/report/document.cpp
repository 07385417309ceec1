#include "shardiff/report/document.hpp"

#include <algorithm>

#include "shardiff/numeric/error.hpp"
#include "shardiff/report/report.hpp"

namespace shardiff {
namespace {

using Describer = void (*)(const Json&, Document&);

Describer describer_for(const Json& report) {
  const std::string command = report.at("command");
  if (report.contains("norms")) return describe_norms;
  if (report.contains("logs")) return describe_log;
  for (const auto& [name, describer] :
       {std::pair<std::string_view, Describer>{"run", describe_judgement},
        {"check", describe_judgement},
        {"compare", describe_comparison},
        {"algos", describe_algorithms},
        {"sweep", describe_sweep},
        {"diff", describe_diff},
        {"replay", describe_replay},
        {"doctor", describe_doctor}}) {
    if (name == command) return describer;
  }
  throw InputError("'{}' is not a command that writes reports", command);
}

}  // namespace

Document describe(const Json& report) {
  Document document{.title = report.at("command"),
                    .verdict = report.at("verdict"),
                    .summary = report.value("message", "")};
  if (document.summary.empty()) describer_for(report)(report, document);
  for (const auto& note : strings_of(report.value("notes", Json::array())))
    document.statements.push_back({"Note", note});
  Table environment{"Environment", {"setting", "value"}, {}, report.at("command") != "doctor"};
  for (const auto& [key, value] : report.at("environment").items())
    environment.rows.push_back({key, plain_text(value)});
  document.tables.push_back(std::move(environment));
  std::erase_if(document.tables, [](const Table& table) { return table.rows.empty(); });
  document.command = reproducing_command(report);
  return document;
}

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

std::string short_number(const Json& number, int digits) {
  return number.is_null() ? "-" : fmt::format("{:.{}g}", number_from(number), digits);
}

Strings strings_of(const Json& list) {
  Strings texts;
  for (const auto& item : list) texts.push_back(plain_text(item));
  return texts;
}

std::string listed(const Strings& names, std::size_t most) {
  if (names.size() <= most) return joined(names, ", ");
  return fmt::format("{} and {} more",
                     joined({names.begin(), names.begin() + static_cast<Index>(most)}, ", "),
                     names.size() - most);
}

std::string problem_title(const Json& report) {
  const Json& environment = report.at("environment");
  std::string where = environment.value("backend", "");
  if (where == "cpu")
    where += fmt::format(" (OpenBLAS {})", environment.value("openblas_core", ""));
  if (where == "cuda") where += fmt::format(" ({})", environment.value("device", ""));
  if (where.starts_with("sim:")) where += " (simulated)";
  Strings parts{report.at("config").value("label", ""), report.value("problem", ""), where};
  std::erase(parts, "");
  return joined(parts, "  ");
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

Tone tone_of(std::string_view verdict) {
  for (const char* good : {"identical", "rounding", "close", "same", "ok"}) {
    if (verdict == good) return Tone::good;
  }
  for (const char* bad :
       {"precision-loss", "overflow", "defect", "different", "changed", "failed", "error"}) {
    if (verdict == bad) return Tone::bad;
  }
  return Tone::neutral;
}

}  // namespace shardiff
