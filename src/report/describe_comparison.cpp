#include <fmt/format.h>

#include "describe.hpp"
#include "shardiff/report/document.hpp"

namespace shardiff {

void describe(const Report& report, const ComparedBody& body, Document& document) {
  document.title = problem_title(report);
  document.summary =
      "Some tensors do not match. Without operands, compare cannot say which side is wrong.";
  if (report.verdict == Outcome::identical) document.summary = "Every tensor has the same bits.";
  if (report.verdict == Outcome::close)
    document.summary =
        "The bits differ, within the tolerance. Only check can say whether that is rounding.";
  Table table{"All tensors",
              {"tensor", "bits differ", "max abs", "assert_close", "max ULPs", "verdict"},
              {},
              true};
  std::size_t problems = 0;
  std::vector<Outcome> verdicts;
  for (const auto& tensor : body.tensors) {
    Strings& row = table.rows.emplace_back(difference_cells(tensor));
    row.push_back(tensor.bitwise ? std::to_string(tensor.bitwise->max_ulps) : "-");
    row.push_back(word_for(tensor.verdict));
    verdicts.push_back(tensor.verdict);
    if (!tensor.problem.empty() && ++problems <= 4)
      document.statements.push_back({"Shape", fmt::format("{}: {}", row[0], tensor.problem)});
  }
  add_screenful(document, table, verdicts);
  add_causes(report, document);
  for (const auto& [names, side] :
       {std::pair{&body.only_expected, "expected"}, {&body.only_actual, "actual"}}) {
    if (!names->empty())
      document.statements.push_back(
          {"Only", fmt::format("On the {} side: {}.", side, listed(*names, 6))});
  }
}

}  // namespace shardiff
