#include "contexts.hpp"

#include <algorithm>
#include <ranges>

#include "assemblies.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

constexpr Index kEmpty = 0;

std::vector<Index> integers_in(const Tensor& tensor) {
  std::vector<Index> numbers(tensor.size());
  for (Index i = 0; Index& number : numbers) number = static_cast<Index>(tensor.at(i++));
  return numbers;
}

bool hides_later_tokens(const StepGraph& graph) {
  const auto has_tokens = [](const AttentionCall& call) { return call.queries.extent(2) > 1; };
  const auto call = std::ranges::find_if(graph.attentions, has_tokens);
  if (call == graph.attentions.end()) return false;
  const Index last = call->queries.extent(2) - 1;
  for (Index query = 0; query < last; ++query) {
    if (call->visible_to(0, 0, query).size() < call->visible_to(0, 0, query + 1).size())
      return true;
  }
  return false;
}

bool has_tokens(const ModuleCall& call) {
  return call.parent < 0 && call.tokens && call.tokens->size() > 0 &&
         call.tokens->dimensions() > 0 && call.tokens->dimensions() <= 2;
}

}  // namespace

// Goes through one rank's passes, and finds the sequence that each run goes on with.
class Contexts::RankReader {
 public:
  RankReader(Contexts& all, std::size_t side, bool is_first)
      : all_(all), side_(side), is_first_(is_first) {}

  Pass read(const ModuleCall& call, const Tensor& tokens) {
    Pass pass{tokens.shape(), integers_in(tokens)};
    pass.contexts.assign(pass.tokens.size(), -1);
    cut_into_runs(call, pass);
    for (Run& run : pass.runs) cut_padding(pass, run);
    std::vector<std::optional<Index>> starts(pass.runs.size());
    // Requests mostly keep their places in the batch, so that is tried first.
    for (const bool in_place : {true, false}) {
      for (std::size_t run = 0; run < starts.size(); ++run) {
        if (!starts[run]) starts[run] = known_start(pass, run, in_place);
      }
      if (in_place) kept_place_ = starts;
    }
    std::set<std::optional<Index>> parted;  // positions
    for (std::size_t run = 0; run < starts.size(); ++run) {
      if (!starts[run] && pass.runs[run].rows.size() == 1) parted.insert(pass.runs[run].position);
    }
    for (std::size_t run = 0; run < starts.size(); ++run) {
      // Beside a request that has parted, an equal token may be that one's by chance.
      const bool is_unsure = starts[run] && !kept_place_[run] && pass.runs[run].rows.size() == 1 &&
                             parted.contains(pass.runs[run].position);
      if (is_unsure) starts[run] = unknown_prefix(length_of(starts[run].value_or(kEmpty)));
      if (!starts[run]) starts[run] = new_start(pass, run);
    }
    for (std::size_t run = 0; run < starts.size(); ++run)
      feed(pass, run, starts[run].value_or(kEmpty));
    earlier_runs_ = pass.runs.size();
    return pass;
  }

 private:
  [[nodiscard]] Index length_of(Index context) const { return all_.contexts_[context].length; }

  // How many of these tokens the side that was read first has after that context.
  [[nodiscard]] Index known_tokens(const Pass& pass, std::span<const Index> rows,
                                   Index context) const {
    Index count = 0;
    for (; !is_first_ && count < std::ssize(rows); ++count) {
      const auto child = all_.children_.find({context, pass.tokens[rows[count]]});
      if (child == all_.children_.end() || !all_.contexts_[child->second].is_fed[1 - side_]) break;
      context = child->second;
    }
    return count;
  }

  void cut_into_runs(const ModuleCall& call, Pass& pass) const {
    const Index length = pass.shape.back();
    const Index count = std::ssize(pass.tokens);
    const auto positions = call.positions && call.positions->size() == count
                               ? integers_in(*call.positions)
                               : std::vector<Index>{};
    const bool has_mask = call.mask && call.mask->dimensions() == 2 &&
                          call.mask->rows() * length == count && call.mask->cols() >= length;
    for (Index first = 0; first < count; first += length) {
      // A mask covers the cache too.
      const Index end = has_mask ? ((first / length) + 1) * call.mask->cols() : 0;
      std::optional<Index> cached = has_mask ? std::optional<Index>(0) : std::nullopt;
      for (Index i = has_mask ? end - call.mask->cols() : 0; cached && i < end - length; ++i)
        *cached += call.mask->at(i) != 0 ? 1 : 0;
      Index last = -1;
      for (Index row = first; row < first + length; ++row) {
        if (has_mask && call.mask->at(end - length + row - first) == 0) continue;
        if (last < 0 || (!positions.empty() && positions[row] != positions[last] + 1))
          pass.runs.push_back({{}, positions.empty() ? cached : positions[row]});
        pass.runs.back().rows.push_back(last = row);
      }
    }
    if (pass.shape.size() == 1 && positions.empty() && !pass.runs.empty()) cut_by_tokens(pass);
  }

  // Padding on the left may come with no mask. It is one token, however often.
  void cut_padding(const Pass& pass, Run& run) const {
    const std::span<const Index> rows = run.rows;
    if (run.position.value_or(0) != 0 || pass.shape.size() != 2 || pass.shape.front() == 1) return;
    std::size_t best = 0;
    for (std::size_t first = 1;
         first + 1 < rows.size() && pass.tokens[rows[first - 1]] == pass.tokens[rows[0]]; ++first) {
      if (known_tokens(pass, rows.subspan(first), kEmpty) >
          std::max<Index>(known_tokens(pass, rows.subspan(best), kEmpty), 1))
        best = first;
    }
    run.rows.erase(run.rows.begin(), run.rows.begin() + static_cast<Index>(best));
  }

  // All requests are in one row, and nothing says where each begins.
  void cut_by_tokens(Pass& pass) const {
    const std::vector<Index> rows = std::exchange(pass.runs, {}).front().rows;
    const bool decodes = rows.size() == earlier_runs_;
    for (std::span<const Index> rest = rows; !rest.empty();) {
      Index known = known_tokens(pass, rest, kEmpty);
      known = known > 1 || pass.runs.empty() ? known : 0;
      for (const OpenEnd& end : ends_)
        known = std::max(known, known_tokens(pass, rest, end.context));
      if (known > 0 || decodes || pass.runs.empty()) pass.runs.emplace_back();
      const auto taken = rest.first(decodes ? 1 : std::max<Index>(known, 1));
      std::ranges::copy(taken, std::back_inserter(pass.runs.back().rows));
      rest = rest.subspan(taken.size());
    }
  }

  // The latest open end for which that holds. No other run can then go on from it.
  std::optional<Index> take_end(const auto& holds) {
    const auto found = std::ranges::find_if(ends_ | std::views::reverse, holds);
    if (found == ends_.rend()) return std::nullopt;
    const Index context = found->context;
    ends_.erase(std::next(found).base());
    all_.is_generating_ = true;
    return context;
  }

  // From which the other side has this run's tokens too. Positions only choose among those, since
  // they may be the fault.
  std::optional<Index> known_start(const Pass& pass, std::size_t number, bool in_place) {
    const Run& run = pass.runs[number];
    const auto known = [&](Index context) { return known_tokens(pass, run.rows, context); };
    const auto fits = [&](Index context) {
      return run.position.value_or(length_of(context)) == length_of(context);
    };
    const Index from_empty =
        run.position || run.rows.size() > 1 || ends_.empty() ? known(kEmpty) : 0;
    if (from_empty > 0 && run.position == 0) return kEmpty;
    const bool has_own_end =
        std::ranges::any_of(ends_, [&](const OpenEnd& end) { return fits(end.context); });
    const auto end = take_end([&](const OpenEnd& each) {
      return known(each.context) > (run.position ? 0 : from_empty) &&
             (in_place ? each.run == number && run.position != 0
                       : fits(each.context) || !has_own_end);
    });
    if (end || in_place) return end;
    if (run.position == 0 || (has_own_end && run.rows.size() == 1)) return std::nullopt;
    // A prefix from the cache.
    Index best = kEmpty;
    const auto [first, last] = all_.by_token_.equal_range(pass.tokens[run.rows.front()]);
    for (const auto& [token, context] : std::ranges::subrange(first, last)) {
      const Index before = all_.contexts_[context].parent;
      const bool is_sure = run.position
                               ? fits(before)
                               : known(before) == std::ssize(run.rows) && pass.shape.size() == 1;
      if (is_sure && known(before) > known(best)) best = before;
    }
    if (known(best) == 0) return std::nullopt;
    if (best != kEmpty) all_.assumed_[side_].insert(best);
    return best;
  }

  Index new_start(const Pass& pass, std::size_t number) {
    const Run& run = pass.runs[number];
    if (run.position ? run.position == 0 : run.rows.size() > 1 || pass.runs.size() != earlier_runs_)
      return kEmpty;
    for (const bool in_place : {true, false}) {
      const auto end = take_end([&](const OpenEnd& each) {
        return (!in_place || each.run == number) &&
               run.position.value_or(length_of(each.context)) == length_of(each.context);
      });
      if (end) return *end;
    }
    // As where padding comes first and is counted, or a model numbers its positions from 2.
    return is_first_ && run.rows.size() > 1 ? kEmpty : unknown_prefix(run.position.value_or(0));
  }

  Index unknown_prefix(Index length) {
    all_.contexts_.push_back({-1, length});
    return std::ssize(all_.contexts_) - 1;
  }

  void feed(Pass& pass, std::size_t run, Index context) {
    if (pass.runs[run].rows.size() > 1 && fed_ends_.contains(context))
      all_.contexts_[context].ends_chunk[side_] = true;
    const bool goes_on = fed_ends_.contains(context);
    for (const Index row : pass.runs[run].rows) {
      const auto [child, is_new] =
          all_.children_.try_emplace({context, pass.tokens[row]}, all_.contexts_.size());
      if (is_new) all_.contexts_.push_back({context, length_of(context) + 1});
      if (is_new && is_first_) all_.by_token_.emplace(pass.tokens[row], child->second);
      pass.contexts[row] = context = child->second;
      all_.contexts_[context].is_fed[side_] = true;
      all_.contexts_[context].reads_cache[side_] |= goes_on;
    }
    // With no cache, each pass has the tokens of an earlier one and one more.
    all_.is_generating_ |= all_.contexts_[context].parent > kEmpty &&
                           fed_ends_.contains(all_.contexts_[context].parent);
    all_.contexts_[context].ends_run[side_] = true;
    fed_ends_.insert(context);
    ends_.push_back({context, run});
  }

  Contexts& all_;
  std::size_t side_;
  bool is_first_;
  std::vector<OpenEnd> ends_;
  std::set<Index> fed_ends_;
  std::vector<std::optional<Index>> kept_place_;
  std::size_t earlier_runs_ = 0;  // in the pass before
};

Contexts::Contexts(const StepGraph& reference, const StepGraph& candidate)
    : is_causal_(hides_later_tokens(reference) || hides_later_tokens(candidate)) {
  const std::array graphs{&reference, &candidate};
  const auto tokens_per_pass = [](const StepGraph* graph) {
    Index tokens = 0;
    for (const ModuleCall& call : graph->calls)
      tokens += has_tokens(call) ? call.tokens->size() : 0;
    return tokens / std::max<Index>(std::ranges::count_if(graph->calls, has_tokens), 1);
  };
  // The side that has whole sequences shows how the other's pieces belong together.
  const auto decodes = [](const StepGraph* graph) {
    return std::ranges::any_of(graph->calls, [](const ModuleCall& call) {
      return has_tokens(call) &&
             (call.positions ? call.positions->size() > 0 && call.positions->at(0) > 0
                             : call.tokens->shape().back() == 1 || call.tokens->dimensions() == 1);
    });
  };
  const bool is_turned =
      decodes(&reference) &&
      (!decodes(&candidate) || tokens_per_pass(&candidate) > 2 * tokens_per_pass(&reference));
  for (const bool is_first : {true, false}) {
    const std::size_t side = is_first == is_turned ? kCandidate : kReference;
    std::map<Index, RankReader> readers;
    std::map<Index, std::pair<std::string, std::size_t>> entered;  // by rank: a module, how often
    for (Index number = 0; const ModuleCall& call : graphs[side]->calls) {
      const Index own = number++;
      if (call.parent >= 0) continue;
      if (call.tokens && has_tokens(call))
        passes_[side].push_back(readers.try_emplace(call.rank, *this, side, is_first)
                                    .first->second.read(call, *call.tokens));
      // A later stage of a pipeline is given no tokens, and has the passes of the first.
      auto& [module, count] = entered.try_emplace(call.rank, call.module, 0).first->second;
      count += module == call.module ? 1 : 0;
      const std::size_t pass = readers.contains(call.rank) ? passes_[side].size() : count;
      if (pass <= passes_[side].size()) pass_of_call_[side][own] = pass - 1;
    }
    for (const StepValue& value : graphs[side]->values) {
      const auto pass = pass_of_call_[side].find(value.call);
      if (pass == pass_of_call_[side].end() || value.logits.empty()) continue;
      const Pass& own = passes_[side][pass->second];
      is_generating_ |= value.rows.size() == own.runs.size() && own.runs.size() < own.tokens.size();
    }
  }
}

bool Contexts::can_align() const {
  const bool have_the_same = std::ranges::all_of(
      contexts_, [](const Context& each) { return each.is_fed[0] == each.is_fed[1]; });
  const bool decodes = std::ranges::any_of(passes_, [](const std::vector<Pass>& passes) {
    return passes.size() > 1 && passes.back().runs.size() == passes.back().tokens.size();
  });
  return !passes_[0].empty() && !passes_[1].empty() && (is_causal_ || decodes || have_the_same);
}

bool Contexts::is_shared(Index context) const {
  return context >= 0 && contexts_[context].is_fed[0] && contexts_[context].is_fed[1];
}

bool Contexts::lacks_decoded(std::size_t side) const {
  bool goes_on = false;
  for (Index number = 0; number < std::ssize(contexts_); ++number) {
    if (!contexts_[number].reads_cache[side]) continue;
    if (is_shared(number)) return false;
    goes_on = goes_on || is_shared(contexts_[number].parent);
  }
  return goes_on;
}

std::vector<Index> Contexts::contexts_of(const StepValue& value, const Pass& pass,
                                         std::size_t side) const {
  const Index rows = std::ssize(value.rows);
  const Index count = std::ssize(pass.tokens);
  const Index length = pass.shape.back();
  const Index batch = count / length;
  const Shape& shape = value.shape;
  const auto extent = [&](std::size_t dim) { return dim + 1 < shape.size() ? shape[dim] : 0; };
  const bool is_batch_first = extent(0) == count || (extent(0) == batch && extent(1) == length);
  const bool is_batch_second = extent(0) == length && extent(1) == batch;
  const bool has_last_tokens = shape.size() == 3 && pass.shape.size() == 2 && shape[0] == batch &&
                               std::ssize(pass.runs) == batch && shape[1] < length;
  const bool are_all_shared =
      std::ranges::all_of(pass.contexts, [&](Index each) { return is_shared(each); });
  std::vector<Index> contexts(rows);
  for (Index row = 0; row < rows; ++row) {
    Index token = -1;
    if (is_batch_first || is_batch_second) {
      token = row / (rows / count);
      if (!is_batch_first) token = (token % batch * length) + (token / batch);
    } else if (has_last_tokens) {
      token = (((row / shape[1]) + 1) * length) - shape[1] + (row % shape[1]);
    } else if (rows == std::ssize(pass.runs)) {
      // The first chunks of a long prompt need no logits, and may have any token's.
      const Index last = pass.runs[row].rows.back();
      token = contexts_[pass.contexts[last]].ends_chunk[side] ? -1 : last;
    }
    if (token < 0) {
      contexts[row] = are_all_shared ? StepValue::kSomeContext : StepValue::kOwnContext;
    } else {
      contexts[row] =
          is_shared(pass.contexts[token]) ? pass.contexts[token] : StepValue::kOwnContext;
    }
  }
  return contexts;
}

void Contexts::label(StepGraph& graph, std::size_t side) const {
  for (StepValue& value : graph.values) {
    const auto pass = pass_of_call_[side].find(outermost_call(graph, value.call));
    value.contexts = pass == pass_of_call_[side].end()
                         ? std::vector(value.rows.size(), StepValue::kOwnContext)
                         : contexts_of(value, passes_[side][pass->second], side);
  }
  graph.has_contexts = true;
  graph.last_tokens.resize(contexts_.size());
  for (const auto& [key, context] : children_) graph.last_tokens[context] = key.second;
  graph.has_cached_prefix = std::ranges::any_of(
      assumed_[side], [&](Index each) { return !contexts_[each].is_fed[side]; });
}

namespace {

using SlotValues = std::array<std::vector<StepValue*>, 2>;

// A result for some of the tokens does not say for which. The other side's rows may.
void label_by_rows(const SlotValues& sides, std::size_t side) {
  const auto is_unknown = [](const StepValue* value) {
    return std::ranges::count(value->contexts, StepValue::kSomeContext) > 0;
  };
  if (std::ranges::none_of(sides[side], is_unknown)) return;
  std::vector<RowKey> keys;
  std::vector<Index> contexts;
  for (const StepValue* value : sides[1 - side]) {
    for (const RowSums& row : value->rows)
      keys.push_back(key_of(row, ColumnOrder::same_columns, value->width()));
    std::ranges::copy(value->contexts, std::back_inserter(contexts));
  }
  const RowIndex index(std::move(keys));
  for (StepValue* value : sides[side] | std::views::filter(is_unknown)) {
    for (std::size_t row = 0; row < value->rows.size(); ++row) {
      const RowSums& own = value->rows[row];
      const auto hit = index.find(key_of(own, ColumnOrder::same_columns, value->width()),
                                  kSameTensor * size_of(own), 1.0);
      if (hit && value->contexts[row] == StepValue::kSomeContext)
        value->contexts[row] = contexts[hit->row];
    }
  }
}

}  // namespace

SharedTokens Contexts::keep_shared_rows(StepGraph& reference, StepGraph& candidate) const {
  std::map<std::pair<std::string, StepValue::Role>, SlotValues> slots;
  for (const std::size_t side : {kReference, kCandidate}) {
    StepGraph& graph = side == kReference ? reference : candidate;
    for (StepValue& value : graph.values)
      slots[{graph.module_of(value), value.role}][side].push_back(&value);
  }
  std::set<Index> results;
  for (const auto& [slot, sides] : slots) {
    const bool is_result = slot.second == StepValue::Role::output && !sides[kReference].empty() &&
                           reference.calls[sides[kReference].front()->call].parent < 0;
    std::array<std::set<Index>, 2> known;
    for (const std::size_t side : {kCandidate, kReference}) {
      if (is_result) label_by_rows(sides, side);
      for (const StepValue* value : sides[side])
        known[side].insert(value->contexts.begin(), value->contexts.end());
    }
    for (const std::size_t side : {kReference, kCandidate}) {
      // Inside the model, rows with no known token are taken to cover all that are shared.
      const bool has_all = !is_result && known[1 - side].contains(StepValue::kSomeContext);
      for (StepValue* value : sides[side]) {
        for (Index& context : value->contexts) {
          if (context >= 0 && !has_all && !known[1 - side].contains(context))
            context = StepValue::kOwnContext;
          if (context >= 0 && is_result && value->width() > 1) results.insert(context);
        }
      }
    }
  }
  SharedTokens tokens{.results = std::ssize(results)};
  std::vector<bool> has_child(contexts_.size());
  for (const Context& each : contexts_) {
    if (each.is_fed[kReference] && each.parent >= 0) has_child[each.parent] = true;
    for (const std::size_t side : {kReference, kCandidate})
      tokens.own[side] += each.is_fed[side] && !each.is_fed[1 - side] ? 1 : 0;
    tokens.shared += each.is_fed[0] && each.is_fed[1] ? 1 : 0;
  }
  for (const std::size_t side : {kReference, kCandidate})
    tokens.lacks_decoded[side] = lacks_decoded(side);
  std::array<std::set<Index>, 2> sampled_from;
  for (const Context& each : contexts_) {
    for (const std::size_t side : {kReference, kCandidate}) {
      if (each.is_fed[side] && is_shared(each.parent) && contexts_[each.parent].ends_run[side])
        sampled_from[side].insert(each.parent);
    }
  }
  tokens.both_sample = std::ranges::any_of(
      sampled_from[0], [&](Index each) { return sampled_from[1].contains(each); });
  // Sequences may part where either side sampled or stopped, and not inside a prompt.
  for (Index last = 0; last < std::ssize(contexts_); ++last) {
    if (has_child[last] || !contexts_[last].is_fed[kReference]) continue;
    Index context = last;
    while (context >= 0 && !is_shared(context)) context = contexts_[context].parent;
    const bool may_part =
        context >= 0 && (contexts_[context].ends_run[0] || contexts_[context].ends_run[1]);
    while (context >= 0 && !results.contains(context)) context = contexts_[context].parent;
    tokens.lacking_sequences += may_part && context >= 0 ? 0 : 1;
  }
  return tokens;
}

}  // namespace shardiff
