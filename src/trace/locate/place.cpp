#include <algorithm>

#include "../align/batches.hpp"
#include "fault_map.hpp"
#include "locate.hpp"
#include "shardiff/numeric/sums.hpp"
#include "shardiff/trace/limits.hpp"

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

std::optional<TokenGrid> token_grid(const StepGraph& graph, const StepValue& value) {
  const auto& tokens = graph.calls[outermost_call(graph, value.call)].tokens;
  if (!tokens || tokens->dimensions() != 2 || value.shape.empty()) return std::nullopt;
  const Shape leading(value.shape.begin(), value.shape.end() - 1);
  const Shape& batch = tokens->shape();
  if (leading != batch && leading != Shape{batch[1], batch[0]}) return std::nullopt;
  return TokenGrid{batch[0], batch[1], leading == batch};
}

std::vector<Selection> selected_rows(const StepGraph& graph, const StepValue& value,
                                     const std::vector<Index>& rows) {
  if (rows.empty()) return {};
  const auto grid = token_grid(graph, value);
  const Shape batch = batch_shape(graph, value.call);
  if (!grid && value.shape.size() > 2 && !batch.empty() && value.shape.front() == batch.front()) {
    Selection samples{IndexKind::sample, {}, batch.front()};
    for (const Index row : rows)
      samples.indices.insert(row * batch.front() / std::ssize(value.rows));
    return {samples};
  }
  if (!grid) return {{IndexKind::row, {rows.begin(), rows.end()}, std::ssize(value.rows)}};
  Selection sequences{IndexKind::sequence, {}, grid->sequences};
  Selection tokens{IndexKind::token, {}, grid->length};
  for (const Index row : rows) {
    sequences.indices.insert(grid->sequence_of(row));
    tokens.indices.insert(grid->token_of(row));
  }
  if (std::ssize(sequences.indices) == grid->sequences) return {tokens};
  return {tokens, sequences};
}

WrongMap token_map(const StepGraph& graph, const StepValue& value, const std::vector<Index>& rows) {
  const auto grid = token_grid(graph, value);
  WrongMap map{grid ? IndexKind::token : IndexKind::row,
               grid ? grid->length : std::ssize(value.rows)};
  std::vector<std::vector<Index>> wrong(grid ? grid->sequences : 1);
  for (const Index row : rows)
    wrong[grid ? grid->sequence_of(row) : 0].push_back(grid ? grid->token_of(row) : row);
  for (Index i = 0; i < std::ssize(wrong); ++i)
    add_strip(map, grid ? std::optional(IndexKind::sequence) : std::nullopt, i,
              marked(map.extent, wrong[i]));
  return map;
}

// The rows of a rescaled value that have another factor than the usual one, or all if there is one.
WrongMap factor_map(const Matcher& matcher, Index value) {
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
WrongMap rank_map(const StepGraph& graph, const std::vector<UnmatchedRows>& all,
                  const std::vector<Index>& ranks) {
  std::map<Index, std::map<Index, bool>> by_rank;
  WrongMap map{IndexKind::rank};
  for (const auto& [value, rows] : all) {
    const Index rank = graph.values[value].rank;
    const Index first = std::ssize(by_rank[rank]);
    for (const auto& [row, is_wrong] : marked(std::ssize(graph.values[value].rows), rows))
      by_rank[rank][first + row] = is_wrong && std::ranges::count(ranks, rank) > 0;
    map.extent = std::max(map.extent, std::ssize(by_rank[rank]));
  }
  for (const auto& [rank, rows] : by_rank) add_strip(map, IndexKind::rank, rank, rows);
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
  if (match.limit * static_cast<double>(own.width()) > kColumnNoise || !(size > 0))
    return std::nullopt;
  const double tolerance = match.limit * std::sqrt(size);
  WrongColumns wrong;
  for (Index column = 0; column < own.width(); ++column) wrong.columns.insert(column);
  for (const auto& [holder, columns] : sums) {
    bool has_other = false;
    for (const double sum : columns) {
      auto near = std::ranges::lower_bound(ordered, std::pair(sum - tolerance, Index{0}));
      has_other = has_other || near == ordered.end() || near->first > sum + tolerance;
      for (; near != ordered.end() && near->first <= sum + tolerance; ++near) {
        if (wrong.columns.erase(near->second) == 0 && sum == 0) break;
      }
    }
    if (has_other && holder.first != kAllRanks && holder.second < own.width())
      wrong.ranks.push_back(holder.first);
  }
  return wrong.columns.empty() ? std::nullopt : std::optional(wrong);
}

Selection selected_columns(const StepGraph& graph, const StepValue& value,
                           const std::set<Index>& columns) {
  const Index parent = graph.calls[value.call].parent;
  const Index head = parent < 0 ? 0 : graph.calls[parent].head_dim;
  std::set<Index> heads;
  for (const Index column : columns) heads.insert(head > 0 ? column / head : 0);
  if (head <= 0 || std::ssize(heads) * head != std::ssize(columns))
    return {IndexKind::column, columns, value.width()};
  return {IndexKind::head, heads, value.width() / head};
}

// The distinct factors on the rows, each with its number of rows. `usual` is the one that is right.
why::UnevenRows factors_of(const Match& match, double usual) {
  std::map<double, Index> counts;
  for (double factor : match.factors) {
    if (factor == 0) continue;
    factor /= usual;
    const double slack = 4 * match.limit * std::abs(factor);
    const auto near = counts.lower_bound(factor - slack);
    ++counts[near != counts.end() && near->first <= factor + slack ? near->first : factor];
  }
  return {counts};
}

// If no input of a call could be compared, its caller may have given it wrong ones.
Index call_with_known_inputs(const StepGraph& graph, const MatchStatuses& statuses, Index output) {
  Index call = graph.values[output].call;
  bool has_unknown = false;
  for (Index value = output; value >= 0 && graph.calls[call].parent >= 0; --value) {
    const StepValue& earlier = graph.values[value];
    if (earlier.call < call && earlier.role == StepValue::Role::input) {
      if (!has_unknown) break;
      call = graph.calls[call].parent;
      has_unknown = false;
    }
    if (earlier.call != call || earlier.role != StepValue::Role::input) continue;
    if (statuses.of(value) != MatchStatus::unknown) break;
    has_unknown = has_unknown || !earlier.from.values.empty();
  }
  return call;
}

}  // namespace

std::optional<double> size_of_fault(const Matcher& matcher, Index value,
                                    const std::vector<Index>& rows, std::size_t sample) {
  const StepValue& own = matcher.reference.values[value];
  const Match& match = matcher.match_of(value);
  Assemblies& assemblies = matcher.assemblies_for(value);
  const bool any_factor = own.is_backward() && match.found == 0 && own.width() > 2;
  std::optional<double> least;
  for (std::size_t i = 0; const Assembly* assembly = assemblies.at(i); ++i) {
    if (assembly->order == ColumnOrder::any_order) continue;
    double distances = 0;
    double sizes = 0;
    for (std::size_t at = 0; at < rows.size(); at += (rows.size() / sample) + 1) {
      const RowKey key = key_of(own.rows[rows[at]], assembly->order, own.width());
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

Place maker_of(const MatchStatuses& statuses, Index value) {
  using enum StepValue::Role;
  const StepGraph& graph = statuses.matcher().reference;
  const StepValue* own = &graph.values[value];
  if (own->role == grad_input) return in_module(graph.module_of(*own));
  if (own->role == output)
    return in_module(graph.calls[call_with_known_inputs(graph, statuses, value)].module);
  const auto is_gradient = [&](Index source) {
    return graph.values[source].is_backward() && !graph.values[source].is_scalar();
  };
  if (own->role == grad_output && statuses.gradients_before(value).empty() &&
      std::ranges::none_of(own->from.values, is_gradient))
    return {Place::Kind::loss};
  // A module that returns its last child's output gets the same gradient just after that child.
  while (own->role == grad_output && own != &graph.values.back() && own[1].role == grad_output &&
         own[1].call == graph.calls[own->call].parent && own[1].shape == own->shape &&
         own[1].rows.front().scattered == own->rows.front().scattered)
    ++own;
  const Index parent = graph.calls[own->call].parent;
  if (parent >= 0) return in_module(graph.calls[parent].module);
  const std::string& module = graph.module_of(*own);
  return module.empty() && own->role == grad_output ? Place{Place::Kind::loss}
                                                    : in_module(owner_of(module));
}

StepFault place_of(const MatchStatuses& statuses, Index value) {
  const StepValue& own = statuses.matcher().reference.values[value];
  return {maker_of(statuses, value), tensor_name(statuses.matcher().reference, own),
          own.is_backward() ? StepPass::backward : StepPass::forward, own.step + 1};
}

StepFault fault_at(const MatchStatuses& statuses, Index value) {
  const Matcher& matcher = statuses.matcher();
  const StepValue& own = matcher.reference.values[value];
  const Match& match = matcher.match_of(value);
  StepFault fault = place_of(statuses, value);
  if (statuses.of(value) == MatchStatus::absent) {
    // With no graph, all that is known is which module the gradient does not reach.
    if (!matcher.reference.has_twins) fault.place = in_module(matcher.reference.module_of(own));
    return fault;
  }
  const auto rows = statuses.missing_rows(value);
  std::set<Index> ranks;
  double non_finite = 0;
  const auto& all_unmatched = matcher.unmatched_rows_of(value);
  for (const auto& unmatched : all_unmatched) {
    const StepValue& theirs = matcher.candidate.values[unmatched.value];
    if (!unmatched.rows.empty()) ranks.insert(theirs.rank);
    for (const Index row : unmatched.rows) non_finite += theirs.rows[row].totals.non_finite;
  }
  fault.ranks = {ranks.begin(), ranks.end()};
  fault.rows = selected_rows(matcher.reference, own, rows);
  fault.difference = size_of_fault(matcher, value, rows, kRowsForSize);
  if (!rows.empty()) fault.maps.push_back(token_map(matcher.reference, own, rows));
  if (const auto wrong = rows.empty() ? std::nullopt : wrong_columns(matcher, value)) {
    const bool is_informative = std::ssize(wrong->columns) < own.width();
    if (is_informative && !wrong->ranks.empty()) fault.ranks = wrong->ranks;
    // The gradient of the logits is largest in the target's column.
    if (!own.is_backward() || !vocabulary_sizes(matcher.reference).contains(own.width())) {
      if (is_informative) fault.columns = selected_columns(matcher.reference, own, wrong->columns);
      add_strip(fault.maps.emplace_back(WrongMap{IndexKind::column, own.width()}), std::nullopt, 0,
                marked(own.width(), wrong->columns));
    }
  }
  if (!ranks.empty()) fault.maps.push_back(rank_map(matcher.candidate, all_unmatched, fault.ranks));
  if (non_finite > 0) {
    fault.difference.reset();
    fault.observation = seen::NonFinite{};
  } else if (!rows.empty() && ranks.empty()) {
    fault.difference.reset();
    fault.observation = seen::RowsOnNoRank{};
  } else if (rows.empty() && !ranks.empty() && statuses.of(value) == MatchStatus::differs) {
    fault.observation = seen::ExtraRows{};
  }
  if (statuses.of(value) != MatchStatus::rescaled) return fault;

  fault.maps = {factor_map(matcher, value)};
  const auto sources = own.is_backward() ? statuses.gradients_before(value) : std::vector<Index>{};
  const double before = sources.empty() ? 1 : matcher.match_of(sources.front()).greatest_factor;
  if (!match.is_uneven()) {
    const double factor = match.greatest_factor / before;
    fault.factor = factor;
    fault.difference = std::abs(factor - 1);
    return fault;
  }
  // Only the loss may give a factor of its own to all rows.
  fault.difference =
      own.is_backward() && sources.empty()
          ? (match.greatest_factor - match.least_factor) / std::abs(match.greatest_factor)
          : std::max(std::abs((match.least_factor / before) - 1),
                     std::abs((match.greatest_factor / before) - 1));
  fault.observation =
      factors_of(match, own.is_backward() && sources.empty() ? match.least_factor : before);
  return fault;
}

std::string shown_name(const Place& place) {
  constexpr std::array kOutsideModel{"",          "loss",  "gradients", "clip",
                                     "optimizer", "state", "sampler"};
  return place.kind == Place::Kind::module ? shown_name(place.module)
                                           : kOutsideModel[static_cast<std::size_t>(place.kind)];
}

}  // namespace shardiff
