#include "place.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "data.hpp"
#include "fault_map.hpp"
#include "shardiff/numeric/sums.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kRowsForSize = 64;

// How a value's rows are tokens of sequences.
struct TokenGrid {
  Index sequences;
  Index length;
  bool is_batch_first;

  [[nodiscard]] Index sequence_of(Index row) const {
    return is_batch_first ? row / length : row % sequences;
  }
  [[nodiscard]] Index token_of(Index row) const {
    return is_batch_first ? row % length : row / sequences;
  }
};

std::optional<TokenGrid> token_grid(const Steps& steps, const StepValue& value) {
  const auto& tokens = steps.calls[outermost_call(steps, value.call)].tokens;
  if (!tokens || tokens->dimensions() != 2 || value.shape.empty()) return std::nullopt;
  const Shape leading(value.shape.begin(), value.shape.end() - 1);
  const Shape& batch = tokens->shape();
  if (leading != batch && leading != Shape{batch[1], batch[0]}) return std::nullopt;
  return TokenGrid{batch[0], batch[1], leading == batch};
}

std::string rows_text(const Steps& steps, const StepValue& value, const std::vector<Index>& rows) {
  if (rows.empty()) return "";
  const auto grid = token_grid(steps, value);
  if (!grid) return runs_text("row", {rows.begin(), rows.end()}, std::ssize(value.rows));
  std::set<Index> sequences;
  std::set<Index> tokens;
  for (const Index row : rows) {
    sequences.insert(grid->sequence_of(row));
    tokens.insert(grid->token_of(row));
  }
  const std::string text = runs_text("token", tokens, grid->length);
  return std::ssize(sequences) == grid->sequences
             ? text
             : fmt::format("{} of {}", text, runs_text("sequence", sequences, grid->sequences));
}

FaultMap token_map(const Steps& steps, const StepValue& value, const std::vector<Index>& rows) {
  const auto grid = token_grid(steps, value);
  FaultMap map{grid ? "token" : "row", grid ? grid->length : std::ssize(value.rows)};
  std::vector<std::vector<Index>> wrong(grid ? grid->sequences : 1);
  for (const Index row : rows)
    wrong[grid ? grid->sequence_of(row) : 0].push_back(grid ? grid->token_of(row) : row);
  for (std::size_t i = 0; i < wrong.size(); ++i)
    add_strip(map, grid ? fmt::format("seq. {}", i) : "whole", marked(map.extent, wrong[i]));
  return map;
}

// The rows of a rescaled value that have another factor than the usual one, or all if there is one.
FaultMap factor_map(const Matcher& matcher, Index value) {
  const Match& match = matcher.match_of(value);
  const double usual = matcher.reference.values[value].is_backward() ? match.least_factor : 1;
  std::vector<Index> rows;
  for (Index row = 0; row < std::ssize(match.factors); ++row) {
    const bool is_usual = std::abs((match.factors[row] / usual) - 1) <= match.factor_slack();
    if (match.holders[row] >= 0 && (!match.is_uneven() || !is_usual)) rows.push_back(row);
  }
  return token_map(matcher.reference, matcher.reference.values[value], rows);
}

// Each rank's rows are those of all its calls, one after another. Ranks that hold parts of the
// same rows all seem wrong there, so `ranks` says which are.
FaultMap rank_map(const Steps& steps, const std::vector<Strays>& all,
                  const std::vector<Index>& ranks) {
  std::map<Index, std::map<Index, bool>> by_rank;
  FaultMap map{"rank, in the order of its own rows"};
  for (const auto& [value, rows] : all) {
    const Index rank = steps.values[value].rank;
    const Index first = std::ssize(by_rank[rank]);
    for (const auto& [row, is_wrong] : marked(std::ssize(steps.values[value].rows), rows))
      by_rank[rank][first + row] = is_wrong && std::ranges::count(ranks, rank) > 0;
    map.extent = std::max(map.extent, std::ssize(by_rank[rank]));
  }
  for (const auto& [rank, rows] : by_rank) add_strip(map, fmt::format("rank {}", rank), rows);
  return map;
}

struct WrongColumns {
  std::set<Index> columns;
  std::vector<Index> ranks;
};

// Column sums add up over tokens, so they are known where a rank, or all ranks, have every token.
std::optional<WrongColumns> wrong_columns(const Matcher& matcher, Index value) {
  const StepValue& own = matcher.reference.values[value];
  const Match& match = matcher.match_of(value);
  constexpr Index kAllRanks = -1;
  std::map<std::pair<Index, Index>, std::vector<double>> sums;
  for (const Index other : matcher.counterparts(value)) {
    const StepValue& theirs = matcher.candidate.values[other];
    if (theirs.slot != own.slot || theirs.width() > own.width()) continue;
    for (const Index rank : {theirs.rank, kAllRanks}) {
      auto& sum = sums[{rank, theirs.width()}];
      sum.resize(theirs.columns.size());
      for (std::size_t i = 0; i < sum.size(); ++i)
        sum[i] += theirs.columns[i] / match.greatest_factor;
    }
  }
  double size = 0;
  std::vector<std::pair<double, Index>> ordered;
  for (const double sum : own.columns) {
    ordered.emplace_back(std::isfinite(sum) ? sum : 0, std::ssize(ordered));
    size += square(sum) / static_cast<double>(own.width());
  }
  std::ranges::sort(ordered);
  // With noise, a column's sum is near some other column's.
  if (match.limit * static_cast<double>(own.width()) > 1e-3 || !(size > 0)) return std::nullopt;
  const double tolerance = match.limit * std::sqrt(size);
  WrongColumns wrong;
  for (Index column = 0; column < own.width(); ++column) wrong.columns.insert(column);
  for (const auto& [holder, columns] : sums) {
    bool has_stray = false;
    for (const double sum : columns) {
      auto near = std::ranges::lower_bound(ordered, std::pair(sum - tolerance, Index{0}));
      has_stray = has_stray || near == ordered.end() || near->first > sum + tolerance;
      for (; near != ordered.end() && near->first <= sum + tolerance; ++near) {
        if (wrong.columns.erase(near->second) == 0 && sum == 0) break;
      }
    }
    if (has_stray && holder.first != kAllRanks && holder.second < own.width())
      wrong.ranks.push_back(holder.first);
  }
  return wrong.columns.empty() ? std::nullopt : std::optional(wrong);
}

std::string columns_text(const Steps& steps, const StepValue& value,
                         const std::set<Index>& columns) {
  const Index parent = steps.calls[value.call].parent;
  const Index head = parent < 0 ? 0 : steps.calls[parent].head_dim;
  std::set<Index> heads;
  for (const Index column : columns) heads.insert(head > 0 ? column / head : 0);
  if (head <= 0 || std::ssize(heads) * head != std::ssize(columns))
    return runs_text("column", columns, value.width());
  return runs_text("head", heads, value.width() / head);
}

// The distinct factors on the rows, each with its number of rows.
std::string factors_text(const Match& match) {
  std::map<double, Index> counts;
  for (const double factor : match.factors) {
    if (factor == 0) continue;
    const double slack = 4 * match.limit * std::abs(factor);
    const auto near = counts.lower_bound(factor - slack);
    ++counts[near != counts.end() && near->first <= factor + slack ? near->first : factor];
  }
  Strings parts;
  for (const auto& [factor, count] : counts)
    parts.push_back(fmt::format("{:.6g} on {}", factor, counted(count, "row")));
  return listed(parts, 4);
}

// If no input of a call could be compared, its caller may have given it wrong ones.
Index call_with_known_inputs(const Steps& steps, const Standings& standings, Index output) {
  Index call = steps.values[output].call;
  bool has_unknown = false;
  for (Index value = output; value >= 0 && steps.calls[call].parent >= 0; --value) {
    const StepValue& earlier = steps.values[value];
    if (earlier.call < call && earlier.role == StepValue::Role::input) {
      if (!has_unknown) break;
      call = steps.calls[call].parent;
      has_unknown = false;
    }
    if (earlier.call != call || earlier.role != StepValue::Role::input) continue;
    if (standings.of(value) != Standing::unknown) break;
    has_unknown = has_unknown || !earlier.from.values.empty();
  }
  return call;
}

}  // namespace

std::string runs_text(const std::string& noun, const std::set<Index>& numbers, Index extent) {
  if (std::ssize(numbers) == extent && extent > 1) return "every " + noun;
  Strings runs;
  for (auto first = numbers.begin(); first != numbers.end();) {
    auto last = first;
    while (std::next(last) != numbers.end() && *std::next(last) == *last + 1) ++last;
    runs.push_back(first == last ? std::to_string(*first) : fmt::format("{} to {}", *first, *last));
    first = ++last;
  }
  const char* plural = noun.ends_with("ch") ? "es" : "s";
  return fmt::format("{}{} {}", noun, numbers.size() > 1 ? plural : "", listed(runs, 4));
}

std::string ranks_text(const std::vector<Index>& ranks) {
  return runs_text("rank", {ranks.begin(), ranks.end()}, 0);
}

std::optional<double> size_of_fault(const Matcher& matcher, Index value,
                                    const std::vector<Index>& rows, std::size_t sample) {
  const StepValue& own = matcher.reference.values[value];
  const Match& match = matcher.match_of(value);
  Assemblies& assemblies = matcher.assemblies_for(value);
  const bool any_factor = own.is_backward() && match.found == 0 && own.width() > 2;
  std::optional<double> least;
  for (std::size_t i = 0; const Assembly* assembly = assemblies.at(i); ++i) {
    if (assembly->likeness == Likeness::any_order) continue;
    double distances = 0;
    double sizes = 0;
    for (std::size_t at = 0; at < rows.size(); at += (rows.size() / sample) + 1) {
      const RowKey key = key_of(own.rows[rows[at]], assembly->likeness, own.width());
      const auto hit = assembly->index.find(
          key, HUGE_VAL, any_factor ? std::nullopt : std::optional(match.greatest_factor));
      distances += hit ? square(hit->distance) : 0;
      for (const double sum : key) sizes += square(sum);
    }
    if (sizes > 0 && distances > 0)
      least = std::min(least.value_or(HUGE_VAL), std::sqrt(distances / sizes));
  }
  return least;
}

std::string tensor_name(const Steps& steps, const StepValue& value) {
  constexpr std::array kRoles{"input", "output", "grad_output", "grad_input"};
  const bool is_first = value.slot.empty() || value.slot == "0";
  return fmt::format("{}/{}{}", shown_name(steps.module_of(value)),
                     kRoles[static_cast<std::size_t>(value.role)],
                     is_first ? "" : '.' + value.slot);
}

std::string maker_of(const Matcher& matcher, const Standings& standings, Index value) {
  using enum StepValue::Role;
  const Steps& steps = matcher.reference;
  const StepValue* own = &steps.values[value];
  if (own->role == grad_input) return shown_name(steps.module_of(*own));
  if (own->role == output)
    return shown_name(steps.calls[call_with_known_inputs(steps, standings, value)].module);
  const auto is_gradient = [&](Index source) {
    return steps.values[source].is_backward() && !steps.values[source].is_scalar();
  };
  if (own->role == grad_output && standings.gradients_before(value).empty() &&
      std::ranges::none_of(own->from.values, is_gradient))
    return "loss";
  // A module that returns its last child's output gets the same gradient just after that child.
  while (own->role == grad_output && own != &steps.values.back() && own[1].role == grad_output &&
         own[1].call == steps.calls[own->call].parent && own[1].shape == own->shape &&
         own[1].rows.front().scattered == own->rows.front().scattered)
    ++own;
  const Index parent = steps.calls[own->call].parent;
  if (parent >= 0) return shown_name(steps.calls[parent].module);
  const std::string& module = steps.module_of(*own);
  return module.empty() && own->role == grad_output ? "loss" : shown_name(owner_of(module));
}

FaultPlace place_of(const Matcher& matcher, const Standings& standings, Index value) {
  const StepValue& own = matcher.reference.values[value];
  return {maker_of(matcher, standings, value), tensor_name(matcher.reference, own),
          own.is_backward() ? "backward" : "forward", own.step + 1};
}

StepFault fault_at(const Matcher& matcher, const Standings& standings, Index value) {
  const StepValue& own = matcher.reference.values[value];
  const Match& match = matcher.match_of(value);
  StepFault fault{place_of(matcher, standings, value)};
  FaultPlace& place = fault.place;
  if (standings.of(value) == Standing::absent) {
    // With no graph, all that is known is which module the gradient does not reach.
    if (!matcher.reference.has_twins) place.module = shown_name(matcher.reference.module_of(own));
    fault.cause = {Cause::inputs_differ,
                   "no gradient reaches it, and on the other side one does",
                   {},
                   "Look for a detach() or no_grad there, or a collective that autograd does not "
                   "know."};
    return fault;
  }
  const auto rows = standings.missing_rows(value);
  std::set<Index> ranks;
  double non_finite = 0;
  const auto all_strays = matcher.strays_of(value);
  for (const auto& strays : all_strays) {
    const StepValue& theirs = matcher.candidate.values[strays.value];
    if (!strays.rows.empty()) ranks.insert(theirs.rank);
    for (const Index row : strays.rows) non_finite += theirs.rows[row].totals.non_finite;
  }
  place.ranks = {ranks.begin(), ranks.end()};
  place.rows = rows_text(matcher.reference, own, rows);
  place.difference = size_of_fault(matcher, value, rows, kRowsForSize);
  if (!rows.empty()) place.maps.push_back(token_map(matcher.reference, own, rows));
  if (const auto wrong = rows.empty() ? std::nullopt : wrong_columns(matcher, value)) {
    const bool is_telling = std::ssize(wrong->columns) < own.width();
    if (is_telling && !wrong->ranks.empty()) place.ranks = wrong->ranks;
    // The gradient of the logits is largest in the target's column.
    if (!own.is_backward() || !vocabulary_sizes(matcher.reference).contains(own.width())) {
      if (is_telling) place.columns = columns_text(matcher.reference, own, wrong->columns);
      add_strip(place.maps.emplace_back(FaultMap{"column", own.width()}), "whole",
                marked(own.width(), wrong->columns));
    }
  }
  if (!ranks.empty()) place.maps.push_back(rank_map(matcher.candidate, all_strays, place.ranks));
  if (non_finite > 0) {
    place.difference.reset();
    place.observation = "It has NaN or infinity.";
  } else if (!rows.empty() && ranks.empty()) {
    place.difference.reset();
    place.observation = "No rank has these rows, and every row that they have is right.";
  } else if (rows.empty() && !ranks.empty() && standings.of(value) == Standing::differs) {
    place.observation = "Every row of the reference is there, but these ranks have others too.";
  }
  if (standings.of(value) != Standing::rescaled) return fault;

  place.maps = {factor_map(matcher, value)};
  const auto sources = own.is_backward() ? standings.gradients_before(value) : std::vector<Index>{};
  const double before = sources.empty() ? 1 : matcher.match_of(sources.front()).greatest_factor;
  if (!match.is_uneven()) {
    const double factor = match.greatest_factor / before;
    place.factor = factor;
    place.difference = std::abs(factor - 1);
    fault.cause = {Cause::wrong_scale,
                   fmt::format("it is {:.7g} times the reference's", factor),
                   {{"factor", factor}}};
    return fault;
  }
  place.difference = (match.greatest_factor - match.least_factor) / std::abs(match.greatest_factor);
  const std::string factors = "rows are the reference's, times " + factors_text(match);
  if (place.module == "loss") {
    fault.cause = {Cause::token_weights, "its " + factors};
  } else {
    place.observation = "Its " + factors + '.';
  }
  return fault;
}

}  // namespace shardiff
