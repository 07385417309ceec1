#pragma once

#include <string>
#include <vector>

#include "shardiff/numeric/text.hpp"
#include "shardiff/report/report.hpp"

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

inline constexpr const char* kLineLabel = "Line";

struct Document {
  std::string title;
  std::string verdict;
  std::string summary;
  std::vector<Table> tables{};
  std::vector<Statement> statements{};
  std::string command{};
};

[[nodiscard]] Document describe(const Report& report);

}  // namespace shardiff
