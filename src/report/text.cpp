#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "shardiff/report/document.hpp"
#include "shardiff/report/outcome.hpp"
#include "shardiff/report/render.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kLineWidth = 100;

std::size_t shown_width(std::string_view text) {
  return static_cast<std::size_t>(
      std::ranges::count_if(text, [](unsigned char byte) { return (byte & 0xc0U) != 0x80; }));
}

std::string tinted(const std::string& text, Tone tone, bool colour) {
  if (!colour || tone == Tone::neutral) return text;
  return fmt::format("\033[1;{}m{}\033[0m", tone == Tone::good ? 32 : 31, text);
}

std::string table_text(const Table& table, bool colour) {
  std::vector<Strings> lines{table.header};
  lines.insert(lines.end(), table.rows.begin(), table.rows.end());
  std::vector<std::size_t> widths(table.header.size());
  std::vector<bool> figures(widths.size(), true);
  for (std::size_t row = 0; row < lines.size(); ++row) {
    for (std::size_t col = 0; col < std::min(lines[row].size(), widths.size()); ++col) {
      lines[row][col] = printable(lines[row][col]);
      widths[col] = std::max(widths[col], shown_width(lines[row][col]));
      figures[col] = figures[col] && col > 0 && (row == 0 || is_figure(lines[row][col]));
    }
  }
  std::string text = table.title.empty() ? "" : printable(table.title) + '\n';
  for (std::size_t row = 0; row < lines.size(); ++row) {
    std::string line;
    for (std::size_t col = 0; col < std::min(lines[row].size(), widths.size()); ++col) {
      const std::string padding(widths[col] - shown_width(lines[row][col]), ' ');
      const std::string cell = tinted(
          lines[row][col], row > 0 && col > 0 ? tone_of(lines[row][col]) : Tone::neutral, colour);
      line += fmt::format("{}{}  ", figures[col] ? padding : cell, figures[col] ? cell : padding);
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text;
}

std::string wrapped(const std::string& text, std::size_t indent) {
  std::string result;
  std::size_t column = indent;
  for (const auto& word : split(text, ' ')) {
    if (column > indent) {
      const bool full = column + 1 + shown_width(word) > kLineWidth;
      result += full ? '\n' + std::string(indent, ' ') : " ";
      column = full ? indent : column + 1;
    }
    result += word;
    column += shown_width(word);
  }
  return result;
}

}  // namespace

std::string render_text(const Document& document, bool colour) {
  std::string verdict = printable(document.verdict);
  for (char& c : verdict) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  std::string text = fmt::format("{}\n\n{}  {}\n", printable(document.title),
                                 tinted(verdict, tone_of(document.verdict), colour),
                                 wrapped(printable(document.summary), verdict.size() + 2));
  for (const auto& table : document.tables) {
    if (!table.detail) text += '\n' + table_text(table, colour);
  }
  std::size_t indent = 0;
  for (const auto& statement : document.statements)
    indent = std::max(indent, statement.label.size() + 2);
  if (indent > 0) text += '\n';
  std::string previous;
  for (const auto& [label, body, code] : document.statements) {
    text += fmt::format("{:{}}{}\n", label == previous ? "" : printable(label), indent,
                        code ? printable(body) : wrapped(printable(body), indent));
    previous = label;
  }
  return text;
}

}  // namespace shardiff
