#include <fmt/format.h>

#include <algorithm>

#include "shardiff/report/document.hpp"
#include "shardiff/report/render.hpp"

namespace shardiff {
namespace {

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

}  // namespace

std::string render_markdown(const Document& document) {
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

}  // namespace shardiff
