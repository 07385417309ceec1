#include <fmt/format.h>

#include "shardiff/report/describe.hpp"
#include "shardiff/report/document.hpp"

namespace shardiff {

void describe_comparison(const Json& report, Document& document) {
  document.title = problem_title(report);
  document.summary =
      "Some tensors do not match. Without operands, compare cannot say which side is wrong.";
  if (document.verdict == "identical") document.summary = "Every tensor has the same bits.";
  if (document.verdict == "close")
    document.summary =
        "The bits differ, within the tolerance. Only check can say whether that is rounding.";
  Table table{"All tensors",
              {"tensor", "bits differ", "max abs", "assert_close", "max ULPs", "verdict"},
              {},
              true};
  std::size_t problems = 0;
  for (const auto& tensor : report.at("tensors")) {
    Strings& row = table.rows.emplace_back(difference_cells(tensor));
    row.push_back(tensor.contains("bitwise") ? plain_text(tensor.at("bitwise").at("max_ulps"))
                                             : "-");
    row.push_back(tensor.at("verdict"));
    if (tensor.contains("problem") && ++problems <= 4)
      document.statements.push_back(
          {"Shape", fmt::format("{}: {}", row[0], plain_text(tensor.at("problem")))});
  }
  add_screenful(document, table, report.at("tensors"));
  add_causes(report, document);
  for (const auto& [key, side] :
       {std::pair{"only_expected", "expected"}, {"only_actual", "actual"}}) {
    if (!report.at(key).empty())
      document.statements.push_back({"Only", fmt::format("On the {} side: {}.", side,
                                                         listed(strings_of(report.at(key)), 6))});
  }
}

}  // namespace shardiff
