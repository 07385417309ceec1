#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "shardiff/report/document.hpp"
#include "shardiff/report/outcome.hpp"
#include "shardiff/report/render.hpp"

namespace shardiff {
namespace {

// A bug tracker's comment takes about three times this, and people add their own text.
constexpr std::size_t kMarkdownLimit = 20'000;
constexpr std::size_t kMostMarkdownRows = 512;
constexpr std::size_t kFewMarkdownRows = 8;

std::string markdown_escaped(const std::string& raw) {
  const std::string text = printable(raw);

  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    const bool starts_link = (c == ':' && text.compare(i, 3, "://") == 0) ||
                             (c == '.' && i >= 3 && text.compare(i - 3, 3, "www") == 0);
    const bool special =
        std::string_view("\\`*[]<>|~&#$!").find(c) != std::string_view::npos ||
        (c == '_' && !(is_alphanumeric_at(text, i - 1) && is_alphanumeric_at(text, i + 1)));
    if (special || starts_link) result += '\\';
    result += c;
    // A bug tracker would notify a user or link an issue. An empty comment parts the two.
    if ((c == '@' || c == '#') && is_alphanumeric_at(text, i + 1)) result += "<!-- -->";
  }
  return result;
}

// Longer than any run of backticks in the text.
std::string fence_for(const std::string& text, std::size_t shortest) {
  std::string fence(shortest, '`');
  while (text.find(fence) != std::string::npos) fence += '`';
  return fence;
}

std::string markdown_table(const Table& table) {
  const auto line = [&](Strings cells) {
    cells.resize(table.header.size());
    std::ranges::transform(cells, cells.begin(), markdown_escaped);
    return fmt::format("| {} |\n", joined(cells, " | "));
  };
  std::string text = line(table.header) + line(Strings(table.header.size(), "---"));
  for (const auto& row : table.rows) text += line(row);
  return text;
}

// Faults stay first, then anything but equal bits. What stays keeps its order.
void keep_rows(std::size_t most, Table& table) {
  if (table.rows.size() <= most + 1) return;
  std::vector<std::size_t> kept(table.rows.size());
  std::iota(kept.begin(), kept.end(), 0);
  std::ranges::stable_sort(kept, {}, [&](std::size_t row) {
    const Strings& cells = table.rows[row];
    const auto is_fault = [](const std::string& cell) { return tone_of(cell) == Tone::bad; };
    return std::pair(std::none_of(cells.begin() + 1, cells.end(), is_fault),
                     std::ranges::count(cells, "identical") > 0);
  });
  kept.resize(most);
  std::ranges::sort(kept);
  std::vector<Strings> rows;
  rows.reserve(most + 1);
  for (const std::size_t row : kept) rows.push_back(table.rows[row]);
  rows.push_back({fmt::format("({} more in the JSON report)", table.rows.size() - most)});
  table.rows = std::move(rows);
}

void shorten(std::size_t most, std::string& text) {
  if (text.size() <= most) return;
  while (most > 0 && (static_cast<unsigned char>(text[most]) & 0xc0U) == 0x80) --most;
  text = text.substr(0, most) + " [cut]";
}

std::string whole_markdown(const Document& document) {
  std::string text =
      fmt::format("### shardiff: {}\n\n**{}**: {}\n\n", markdown_escaped(document.title),
                  markdown_escaped(document.verdict), markdown_escaped(document.summary));
  for (const auto& [label, body, code] : document.statements) {
    text += fmt::format("- **{}**: {}\n", markdown_escaped(label),
                        code ? fmt::format("{0} {1} {0}", fence_for(body, 1), printable(body))
                             : markdown_escaped(body));
  }
  for (const auto& table : document.tables) {
    if (!table.detail)
      text +=
          fmt::format("\n{}{}", table.title.empty() ? "" : markdown_escaped(table.title) + "\n\n",
                      markdown_table(table));
  }
  text += fmt::format("\nTo reproduce:\n\n{0}sh\n{1}\n{0}\n", fence_for(document.command, 3),
                      printable(document.command));
  for (const auto& table : document.tables) {
    if (table.detail)
      text += fmt::format("\n<details><summary>{}</summary>\n\n{}\n</details>\n",
                          html_escaped(table.title), markdown_table(table));
  }
  return text;
}

}  // namespace

std::string render_markdown(const Document& document) {
  std::string text = whole_markdown(document);
  for (std::size_t rows = kMostMarkdownRows; text.size() >= kMarkdownLimit && rows > 0;
       rows = rows * 3 / 4) {
    Document shorter = document;
    for (auto& table : shorter.tables) keep_rows(rows, table);
    // Only very long names make a report with so few rows too long.
    if (rows < kFewMarkdownRows) {
      const std::size_t most = rows * kMarkdownLimit / 200;
      shorter.statements.resize(std::min(shorter.statements.size(), 4 * rows));
      for (auto* part : {&shorter.title, &shorter.summary, &shorter.command}) shorten(most, *part);
      for (auto& statement : shorter.statements) shorten(most, statement.text);
      for (auto& table : shorter.tables) {
        for (auto& row : table.rows) shorten(most, row.front());
      }
    }
    text = whole_markdown(shorter);
  }
  return text;
}

}  // namespace shardiff
