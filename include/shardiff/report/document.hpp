#pragma once

#include <string>
#include <vector>

#include "shardiff/config/json.hpp"
#include "shardiff/config/vocabulary.hpp"

// What a report says, apart from any format. Every string is plain text: each printer escapes it.
namespace shardiff {

struct Table {
  std::string title;
  Strings header;
  std::vector<Strings> rows{};
  bool detail = false;  // left out of the text form, and folded in the others
};

// A labelled line of the answer, such as Why or Fix.
struct Statement {
  std::string label;
  std::string text;
  bool code = false;  // to be pasted, so never wrapped
};

struct Document {
  std::string title;
  std::string verdict;
  std::string summary;
  std::vector<Table> tables{};
  std::vector<Statement> statements{};
  std::string command{};
};

[[nodiscard]] Document describe(const Json& report);

// One for each kind of report.
void describe_judgement(const Json& report, Document& document);
void describe_norms(const Json& report, Document& document);
void describe_comparison(const Json& report, Document& document);
void describe_algorithms(const Json& report, Document& document);
void describe_log(const Json& report, Document& document);
void describe_sweep(const Json& report, Document& document);
void describe_diff(const Json& report, Document& document);
void describe_replay(const Json& report, Document& document);
void describe_doctor(const Json& report, Document& document);

// Pieces that several of them use.
[[nodiscard]] std::string short_number(const Json& number, int digits = 3);
[[nodiscard]] Strings strings_of(const Json& list);
[[nodiscard]] std::string listed(const Strings& names, std::size_t most);
[[nodiscard]] std::string problem_title(const Json& report);

enum class ReportFormat : std::uint8_t { text, markdown, html, csv };
template <>
inline Strings spellings<ReportFormat>() {
  return {"text", "markdown", "html", "csv"};
}

[[nodiscard]] std::string render_text(const Document& document, bool colour);
[[nodiscard]] std::string render_markdown(const Document& document);
[[nodiscard]] std::string render_html(const Document& document, const Json& report);
// The first table.
[[nodiscard]] std::string render_csv(const Document& document);
[[nodiscard]] std::string render(const Json& report, ReportFormat format, bool colour);

// Control characters become visible, so that a name cannot drive a terminal or break a line.
[[nodiscard]] std::string printable(std::string_view text);
[[nodiscard]] std::string html_escaped(std::string_view text);
[[nodiscard]] std::string html_figures(const Json& report);

enum class Tone : std::uint8_t { good, bad, neutral };
[[nodiscard]] Tone tone_of(std::string_view verdict);

}  // namespace shardiff
