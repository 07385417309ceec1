// The tables and causes that run, check and compare have in common.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "shardiff/numeric/tensor.hpp"
#include "shardiff/report/describe.hpp"
#include "shardiff/report/document.hpp"
#include "shardiff/report/outcome.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kScreenRows = 12;

std::string share_of(const Json& count, const Json& tensor) {
  if (count == 0) return "0";
  return percent(count.get<double>() /
                 static_cast<double>(element_count(tensor.at("shape").get<Shape>())));
}

}  // namespace

Strings difference_cells(const Json& tensor) {
  if (!tensor.contains("bitwise")) return {tensor.at("name"), "-", "-", "-"};
  const Json& mismatched = tensor.at("tolerance").at("mismatched");
  return {tensor.at("name"), share_of(tensor.at("bitwise").at("different"), tensor),
          short_number(tensor.at("bitwise").at("max_abs")),
          mismatched == 0 ? "passes" : fmt::format("fails ({})", share_of(mismatched, tensor))};
}

bool is_bad(const Json& entry) {
  return tone_of(entry.at("verdict").get<std::string>()) == Tone::bad;
}

void add_screenful(Document& document, const Table& all, const Json& entries) {
  std::vector<std::size_t> shown(all.rows.size());
  std::iota(shown.begin(), shown.end(), 0);
  const std::size_t step = (shown.size() / kScreenRows) + 1;
  std::ranges::stable_sort(shown, {}, [&](std::size_t i) {
    return std::tuple(!is_bad(entries[i]), entries[i].at("verdict") == "identical",
                      is_bad(entries[i]) ? 0 : i % step);
  });
  shown.resize(std::min(shown.size(), kScreenRows));
  std::ranges::sort(shown);
  Table screenful{"", all.header};
  for (const std::size_t i : shown) screenful.rows.push_back(all.rows[i]);
  if (shown.size() < all.rows.size())
    screenful.rows.push_back({fmt::format("({} more)", all.rows.size() - shown.size())});
  document.tables.push_back(screenful);
  if (shown.size() < all.rows.size()) document.tables.push_back(all);
}

void add_causes(const Json& report, Document& document) {
  const bool faulty = tone_of(document.verdict) == Tone::bad;
  std::size_t shown = 0;
  Strings remedies;
  for (const auto& cause : report.at("causes")) {
    if ((faulty && (!is_bad(cause) || cause.value("allowed", false))) || ++shown > 4) continue;
    const std::string side = cause.at("side");
    const std::string whose =
        side == "both" ? " on both sides" : fmt::format(" on the {} side", side);
    document.statements.push_back(
        {"Why",
         fmt::format("{} in {}{}{}: {}.", plain_text(cause.at("name")),
                     listed(strings_of(cause.at("tensors")), 3),
                     (is_bad(cause) || cause.contains("remedy")) && side != "actual" ? whose : "",
                     cause.value("allowed", false) ? " (allowed)" : "",
                     plain_text(cause.at("evidence")))});
    if ((faulty || !is_bad(cause)) && cause.contains("remedy") &&
        std::ranges::count(remedies, plain_text(cause.at("remedy"))) == 0)
      remedies.push_back(cause.at("remedy"));
  }
  if (shown > 4)
    document.statements.push_back({"Why", fmt::format("The JSON report has {} more.", shown - 4)});
  for (const auto& remedy : remedies)
    document.statements.push_back({faulty ? "Fix" : "To avoid", remedy});
}

}  // namespace shardiff
