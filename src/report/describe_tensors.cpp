// The tables and causes that run, check and compare have in common.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "describe.hpp"
#include "shardiff/numeric/tensor.hpp"
#include "shardiff/report/document.hpp"
#include "shardiff/report/outcome.hpp"

namespace shardiff {
namespace {

std::string share_of(Index count, const TensorEntry& tensor) {
  return count == 0 ? "0"
                    : percent(static_cast<double>(count) /
                              static_cast<double>(element_count(tensor.shape)));
}

}  // namespace

Strings difference_cells(const TensorEntry& tensor) {
  if (!tensor.bitwise || !tensor.tolerance) return {tensor.name, "-", "-", "-"};
  const Index mismatched = tensor.tolerance->mismatched;
  return {tensor.name, share_of(tensor.bitwise->different, tensor),
          short_number(tensor.bitwise->max_abs),
          mismatched == 0 ? "passes" : fmt::format("fails ({})", share_of(mismatched, tensor))};
}

void add_screenful(Document& document, const Table& all, const std::vector<Outcome>& verdicts,
                   const Strings& named) {
  std::vector<std::size_t> shown(all.rows.size());
  std::iota(shown.begin(), shown.end(), 0);
  const std::size_t step = (shown.size() / kScreenRows) + 1;
  std::ranges::stable_sort(shown, {}, [&](std::size_t i) {
    return std::tuple(std::ranges::count(named, all.rows[i].front()) == 0, !is_bad(verdicts[i]),
                      verdicts[i] == Outcome::identical, is_bad(verdicts[i]) ? 0 : i % step);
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

void add_causes(const Report& report, Document& document) {
  const bool faulty = is_bad(report.verdict);
  const auto* judged = report.as<JudgedBody>();
  const bool is_step = judged != nullptr && judged->step;
  std::size_t shown = 0;
  Strings remedies;
  for (const auto& cause : report.causes) {
    // In a whole step, nearly every tensor differs before the module that it enters.
    if (is_step && cause.name == "inherited") continue;
    if ((faulty && (!is_bad(cause.verdict) || cause.allowed)) || ++shown > 4) continue;
    const std::string& side = cause.side;
    const std::string whose =
        side == "both" ? " on both sides" : fmt::format(" on the {} side", side);
    document.statements.push_back(
        {"Why",
         fmt::format(
             "{} in {}{}{}: {}.", cause.name, listed(cause.tensors, 3),
             (is_bad(cause.verdict) || !cause.remedy.empty()) && side != "actual" ? whose : "",
             cause.allowed ? " (allowed)" : "", cause.evidence)});
    if ((faulty || !is_bad(cause.verdict)) && !cause.remedy.empty() &&
        std::ranges::count(remedies, cause.remedy) == 0)
      remedies.push_back(cause.remedy);
  }
  if (shown > 4)
    document.statements.push_back({"Why", fmt::format("The JSON report has {} more.", shown - 4)});
  for (const auto& remedy : remedies)
    document.statements.push_back({faulty ? "Fix" : "To avoid", remedy});
}

}  // namespace shardiff
