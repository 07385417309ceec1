// The other way round from rows.cpp: looks for the candidate's rows among the reference's.
#include <algorithm>
#include <cmath>

#include "rows.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

// Searches with limits this near to each other find the same rows, but for borderline ones.
constexpr double kSameLimit = 0.1;

bool may_have_any_factor(const StepValue& value) {
  return value.is_backward() && value.width() >= kFewestForDirection;
}

bool has_some_rows(const UnmatchedRows& each) { return !each.rows.empty(); }

}  // namespace

const Matcher::Unmatched& Matcher::unmatched(Index value) const {
  const StepValue& own = reference.values[value];
  const Match& match = matches_[value];
  std::vector factors{own.is_backward() ? match.greatest_factor : 1};
  if (own.is_backward()) std::ranges::copy(match.shared_factors, std::back_inserter(factors));
  const auto is_alike = [&](const UnmatchedSearch& each) {
    const double slack = may_have_any_factor(own) ? kSameLimit : kSameLimit * match.limit;
    return std::abs(each.limit - match.limit) <= kSameLimit * match.limit &&
           std::ranges::equal(each.factors, factors, [&](double a, double b) {
             return std::abs(a - b) <= slack * std::abs(b);
           });
  };
  auto& searches = searches_[{slot_of(reference, own), own.width(), own.slot}];
  auto search = std::ranges::find_if(searches, is_alike);
  if (search == searches.end()) {
    search_unmatched(value, searches.emplace_back(UnmatchedSearch{match.limit, factors}));
    search = searches.end() - 1;
  }
  // A pipeline first runs on uninitialised memory, to learn its shapes. Such a call comes on top of
  // others on its rank, which are right and already have as many rows as the reference.
  const bool has_enough = match.missing.empty() && search->right_rows >= own.rows.size();
  return has_enough ? search->without_trials : search->all;
}

void Matcher::search_unmatched(Index value, UnmatchedSearch& search) const {
  const StepValue& own = reference.values[value];
  std::vector<RowSums> wanted;
  std::vector<RowSums> in_own_slot;
  for (const Index other : in_reference_.at(slot_of(reference, own))) {
    const StepValue& each = reference.values[other];
    if (each.width() != own.width()) continue;
    std::ranges::copy(each.rows, std::back_inserter(wanted));
    if (each.slot == own.slot) std::ranges::copy(each.rows, std::back_inserter(in_own_slot));
  }
  const double typical = typical_row(in_own_slot) * std::abs(search.factors.front());
  std::map<Index, std::vector<bool>> explained;
  Assemblies& assemblies = assemblies_for(value);
  for (std::size_t i = 0; const Assembly* assembly = assemblies.at(i); ++i) {
    if (!assembly->is_usable(search.limit)) continue;
    const auto key = [&](const RowSums& row) { return key_of(row, assembly->order, own.width()); };
    std::vector<RowKey> keys(wanted.size());
    std::ranges::transform(wanted, keys.begin(), key);
    const RowIndex index(std::move(keys));
    for (Index number = 0; number < std::ssize(assembly->rows); ++number) {
      const RowSums& row = assembly->rows[number];
      const double tolerance = search.limit * std::max(size_of(row), typical);
      const auto has_factor = [&](double each) {
        return index.contains(key(row), tolerance, 1 / each);
      };
      const bool is_known =
          (own.is_backward() && size_of(row) <= tolerance && row.totals.non_finite == 0) ||
          (may_have_any_factor(own) && index.contains(key(row), tolerance, std::nullopt)) ||
          std::ranges::any_of(search.factors, has_factor);
      const auto& block = assembly->block_of(number);
      for (const Index member : block.values) {
        auto& rows = explained[member];
        rows.resize(candidate.values[member].rows.size());
        if (is_known) rows[number - block.first_row] = true;
      }
    }
  }
  // Where the reference has several values here, each answers for its own slot.
  const bool has_own_slot = std::ranges::any_of(
      explained, [&](const auto& entry) { return candidate.values[entry.first].slot == own.slot; });
  std::set<Index> right_ranks;
  for (const auto& [member, rows] : explained) {
    const StepValue& theirs = candidate.values[member];
    if (has_own_slot && theirs.slot != own.slot) continue;
    UnmatchedRows& found = search.all.values.emplace_back(UnmatchedRows{member, {}});
    for (Index row = 0; row < std::ssize(rows); ++row) {
      if (!rows[row] && theirs.is_shared(row)) found.rows.push_back(row);
    }
    if (has_some_rows(found)) continue;
    right_ranks.insert(theirs.rank);
    search.right_rows += rows.size();
  }
  search.without_trials = search.all;
  std::erase_if(search.without_trials.values, [&](const UnmatchedRows& each) {
    return has_some_rows(each) && right_ranks.contains(candidate.values[each.value].rank);
  });
  for (Unmatched* each : {&search.all, &search.without_trials})
    each->has_rows = std::ranges::any_of(each->values, has_some_rows);
}

}  // namespace shardiff
