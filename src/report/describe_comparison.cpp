#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "describe.hpp"
#include "shardiff/report/document.hpp"
#include "shardiff/report/outcome.hpp"

namespace shardiff {
namespace {

// By verdict, then by the share of elements beyond the tolerance, then by the largest gap.
auto badness_of(const ComparedEntry* tensor) {
  const auto elements = static_cast<double>(std::max<Index>(element_count(tensor->shape), 1));
  const double share =
      tensor->tolerance ? static_cast<double>(tensor->tolerance->mismatched) / elements : HUGE_VAL;
  const double gap = tensor->bitwise ? tensor->bitwise->max_abs : 0;
  return std::tuple(is_bad(tensor->verdict), tensor->verdict != Outcome::identical,
                    tensor->verdict == Outcome::identical ? 0 : share,
                    std::isnan(gap) ? HUGE_VAL : gap);
}

void add_compared_table(const ComparedBody& body, Document& document) {
  std::vector<const ComparedEntry*> tensors;
  tensors.reserve(body.tensors.size());
  for (const auto& tensor : body.tensors) tensors.push_back(&tensor);
  if (tensors.size() > kScreenRows) std::ranges::stable_sort(tensors, std::greater{}, badness_of);
  Table table{
      "All tensors",
      {"tensor", "bits differ", "max abs", "assert_close", "max ULPs", "verdict", "first at"},
      {},
      true};
  for (const ComparedEntry* tensor : tensors) {
    const auto& bitwise = tensor->bitwise;
    Strings& row = table.rows.emplace_back(difference_cells(*tensor));
    row.insert(row.end(),
               {bitwise ? std::to_string(bitwise->max_ulps) : "-", word_for(tensor->verdict),
                bitwise && bitwise->first_at ? shape_text(*bitwise->first_at) : "-"});
  }
  Table screenful{"",
                  table.header,
                  {table.rows.begin(),
                   table.rows.begin() + std::min<Index>(std::ssize(table.rows), kScreenRows)}};
  const std::size_t others = table.rows.size() - screenful.rows.size();
  if (others > 0) screenful.rows.push_back({fmt::format("({} more)", others)});
  document.tables.push_back(std::move(screenful));
  if (others > 0) document.tables.push_back(std::move(table));
}

// Of the tensors that are furthest off, unless they differ all over.
void add_locations(const ComparedBody& body, Document& document) {
  std::vector<const ComparedEntry*> tensors;
  for (const auto& tensor : body.tensors) {
    const auto is_whole = [](const std::vector<std::array<Index, 2>>& runs, Index extent) {
      return runs.size() == 1 && runs[0][1] - runs[0][0] + 1 == extent;
    };
    if (!tensor.location || tensor.shape.empty() || tensor.shape.back() == 0) continue;
    const Index cols = tensor.shape.back();
    if (!is_whole(tensor.location->columns, cols) ||
        !is_whole(tensor.location->rows, element_count(tensor.shape) / cols))
      tensors.push_back(&tensor);
  }
  std::ranges::stable_sort(tensors, std::greater{}, badness_of);
  tensors.resize(std::min<std::size_t>(tensors.size(), 3));
  for (const ComparedEntry* tensor : tensors)
    document.statements.push_back(
        {"Where",
         fmt::format("{}, in {}.", tensor->name, tensor->location.value_or(LocationEntry{}).text)});
}

void add_mapping(const ComparedBody& body, Document& document) {
  Table table{"Names", {"expected", "actual"}, {}, true};
  Strings kinds;
  for (const auto& tensor : body.tensors) {
    if (tensor.actual_name.empty()) continue;
    table.rows.push_back({tensor.name, tensor.actual_name});
    const std::string text = fmt::format("{} = {}", tensor.name, tensor.actual_name);
    if (kinds.size() < 3 && std::ranges::count(kinds, without_numbers(text), without_numbers) == 0)
      kinds.push_back(text);
  }
  if (kinds.empty()) return;
  document.statements.push_back(
      {"Names", fmt::format("Paired under other names: {}{}.", joined(kinds, ", "),
                            table.rows.size() > kinds.size()
                                ? fmt::format(" and {} more", table.rows.size() - kinds.size())
                                : "")});
  document.tables.push_back(std::move(table));
}

}  // namespace

void describe(const Report& report, const ComparedBody& body, Document& document) {
  document.title = problem_title(report);
  document.summary = "Some tensors do not match. compare cannot say which side is wrong.";
  if (report.verdict == Outcome::identical) document.summary = "Every tensor has the same bits.";
  if (report.verdict == Outcome::close)
    document.summary =
        "The bits differ, within the tolerance. Only check can say whether that is rounding.";
  add_compared_table(body, document);
  if (!body.expected_format.empty() || !body.actual_format.empty()) {
    const auto kind = [](const std::string& format) { return format.empty() ? "a file" : format; };
    document.statements.push_back(
        {"Read", fmt::format("Expected: {}. Actual: {}.", kind(body.expected_format),
                             kind(body.actual_format))});
  }
  add_mapping(body, document);
  std::size_t problems = 0;
  for (const auto& tensor : body.tensors) {
    if (!tensor.problem.empty() && !tensor.bitwise && ++problems <= 4)
      document.statements.push_back({"Shape", fmt::format("{}: {}", tensor.name, tensor.problem)});
  }
  add_locations(body, document);
  add_causes(report, document);
  for (const auto& [names, side] :
       {std::pair{&body.only_expected, "expected"}, {&body.only_actual, "actual"}}) {
    if (!names->empty())
      document.statements.push_back(
          {"Only", fmt::format("On the {} side: {}.", side, listed(*names, 6))});
  }
}

}  // namespace shardiff
