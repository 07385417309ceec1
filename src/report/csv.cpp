
#include <algorithm>

#include "shardiff/numeric/error.hpp"
#include "shardiff/report/document.hpp"
#include "shardiff/report/render.hpp"

namespace shardiff {
namespace {

// A leading = + - or @ would make a spreadsheet run the cell as a formula.
std::string csv_cell(const std::string& raw) {
  std::string cell = printable(raw);
  if (cell.find_first_of("=+-@") == 0 && !is_figure(cell)) cell.insert(0, "'");
  if (cell.find_first_of(",\";") == std::string::npos) return cell;
  std::string quoted = "\"";
  for (const char c : cell) quoted.append(c == '"' ? 2 : 1, c);
  return quoted + '"';
}

}  // namespace

std::string render_csv(const Document& document) {
  if (document.tables.empty()) throw InputError("this report has no table to print as CSV");
  std::string text;
  const auto add = [&](Strings cells) {
    std::ranges::transform(cells, cells.begin(), csv_cell);
    text += joined(cells, ",") + "\r\n";
  };
  // The screenful of a long table is followed by the whole of it.
  const bool abridged =
      document.tables.size() > 1 && document.tables[0].header == document.tables[1].header;
  const Table& table = document.tables.at(abridged ? 1 : 0);
  Strings header = table.header;
  std::vector<Strings> rows = table.rows;
  // A fault's line has a column of its own, in the first row.
  const auto line = std::ranges::find(document.statements, kLineLabel, &Statement::label);
  if (line != document.statements.end() && !rows.empty()) {
    header.emplace_back("line");
    for (Strings& row : rows) row.resize(header.size());
    rows.front().back() = line->text;
  }
  add(header);
  for (const auto& row : rows) add(row);
  return text;
}

}  // namespace shardiff
