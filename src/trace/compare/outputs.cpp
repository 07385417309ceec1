// The model's outputs, and the gradients of its inputs.
#include <algorithm>

#include "../align/batches.hpp"
#include "../locate/locate.hpp"
#include "compare.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

using enum StepValue::Role;

// A pipeline's last stage is not the whole model, but its last module has the same output.
Index comparable_copy_of(const Matcher& matcher, Index value) {
  const auto& values = matcher.reference.values;
  for (Index same = value; !matcher.match_of(same).comparable;) {
    const auto& sources = values[same].from.values;
    if (sources.size() != 1 || sources.front() >= same ||
        values[sources.front()].rows.data() != values[same].rows.data())
      return value;
    same = sources.front();
    if (matcher.match_of(same).comparable) return same;
  }
  return value;
}

// One number for each sample, which changes with the order of its rows. None unless the value has
// so many samples in its first dimension.
std::vector<double> sample_sums(const StepValue& value, Index samples) {
  if (value.shape.empty() || value.shape.front() != samples) return {};
  if (value.shape.size() == 1) return {value.columns.begin(), value.columns.end()};
  const Index rows = std::ssize(value.rows) / samples;
  std::vector<double> sums(samples);
  for (Index row = 0; row < std::ssize(value.rows); ++row)
    sums[row / rows] += value.rows[row].scattered * std::cos(static_cast<double>(row % rows)) /
                        std::sqrt(static_cast<double>(rows));
  return sums;
}

// Likewise of the tokens or the first input of a pass, but exact, so that it tells samples apart.
std::vector<double> sample_keys(const StepGraph& graph, Index call) {
  const auto& tokens = graph.calls[outermost_call(graph, call)].tokens;
  if (!tokens) {
    const StepValue* first = first_input(graph, outermost_call(graph, call));
    return first == nullptr || first->shape.size() < 2 ? std::vector<double>{}
                                                       : sample_sums(*first, first->shape.front());
  }
  std::vector<double> keys(tokens->size() > 0 && tokens->dimensions() > 0 ? tokens->extent(0) : 0);
  for (Index i = 0; i < tokens->size() && !keys.empty(); ++i) {
    const Index length = tokens->size() / std::ssize(keys);
    keys[i / length] += (tokens->at(i) + 1) * std::cos(static_cast<double>(i % length));
  }
  return keys;
}

// A rank that has some of the reference's samples must give each its own result.
bool has_moved_samples(const Matcher& matcher, Index value, const StepValue& theirs) {
  const StepValue& own = matcher.reference.values[value];
  const auto own_keys = sample_keys(matcher.reference, own.call);
  const auto their_keys = sample_keys(matcher.candidate, theirs.call);
  const auto wanted = sample_sums(own, std::ssize(own_keys));
  const auto found = sample_sums(theirs, std::ssize(their_keys));
  if (wanted.empty() || found.empty() || found.size() > wanted.size() ||
      !std::ranges::equal(std::span(own.shape).subspan(1), std::span(theirs.shape).subspan(1)))
    return false;
  std::multimap<double, double> by_key;
  for (std::size_t i = 0; i < wanted.size(); ++i) by_key.emplace(own_keys[i], wanted[i]);
  const double tolerance =
      kRowGrowth * matcher.match_of(value).limit * std::sqrt(own.totals().squares);
  for (std::size_t i = 0; i < found.size(); ++i) {
    const auto [first, last] = by_key.equal_range(their_keys[i]);
    const auto is_right = [&](const auto& each) {
      return std::abs(each.second - found[i]) <= tolerance;
    };
    if (first != last && std::none_of(first, last, is_right)) return true;
  }
  return false;
}

// A call on the reference's own input must give the rows in the reference's order too.
bool has_moved_rows(const Matcher& matcher, Index value) {
  const StepValue& own = matcher.reference.values[value];
  const Match& match = matcher.match_of(value);
  if (match.is_partial) return false;
  const double typical = typical_row(own.rows);
  const double factor = own.is_backward() ? match.greatest_factor : 1;
  const auto in_place = [&](const RowSums& a, const RowSums& b) {
    return std::abs(a.scattered - (b.scattered / factor)) <=
           2 * match.limit * std::max(size_of(a), typical);
  };
  // An earlier stage of a pipeline has other rows altogether.
  std::set<Index> with_other_rows;
  for (const auto& [other, rows] : matcher.unmatched_rows_of(value)) {
    if (rows.size() == matcher.candidate.values[other].rows.size()) with_other_rows.insert(other);
  }
  std::map<Index, bool> rank_has_order;
  for (const Index other : matcher.counterparts(value)) {
    const StepValue& theirs = matcher.candidate.values[other];
    if (theirs.slot != own.slot || with_other_rows.contains(other)) continue;
    const bool is_same_input =
        had_same_input(matcher.reference, own.call, matcher.candidate, theirs.call);
    const Shape& whole = theirs.declared_shape;
    if (is_same_input && theirs.shape == own.shape) {
      rank_has_order[theirs.rank] |= std::ranges::equal(own.rows, theirs.rows, in_place);
    } else if (is_same_input && whole.size() == own.shape.size() && whole != own.shape &&
               element_count(whole) == element_count(own.shape)) {
      return true;
    } else if (!is_same_input && !own.is_backward() && theirs.shape != own.shape) {
      rank_has_order[theirs.rank] |= !has_moved_samples(matcher, value, theirs);
    }
  }
  return std::ranges::any_of(rank_has_order, [](const auto& entry) { return !entry.second; });
}

// Whether a rank has the right results, but gives one request that of another. Two requests with
// the same last token cannot be told apart.
bool has_other_order(const Matcher& matcher, Index value) {
  const StepValue& own = matcher.reference.values[value];
  const Match& match = matcher.match_of(value);
  const double typical = typical_row(own.rows);
  for (Index row = 0; row < std::ssize(own.rows); ++row) {
    if (match.holders[row] < 0 || match.is_partial || own.contexts[row] < 0) continue;
    const StepValue& theirs = matcher.candidate.values[match.holders[row]];
    const auto place = std::ranges::find(theirs.contexts, own.contexts[row]);
    if (theirs.width() != own.width() || place == theirs.contexts.end()) continue;
    const Index other = place - theirs.contexts.begin();
    const auto is_right = [&](Index each) {
      return std::abs(theirs.rows[each].scattered - own.rows[row].scattered) <=
             2 * match.limit * std::max(size_of(own.rows[row]), typical);
    };
    if (is_right(other)) continue;
    const auto& tokens = matcher.reference.last_tokens;
    bool is_beside = false;
    for (Index each = 0; each < std::ssize(theirs.rows); ++each)
      is_beside = is_beside || (theirs.contexts[each] >= 0 && is_right(each) &&
                                tokens[theirs.contexts[each]] == tokens[own.contexts[row]]);
    if (!is_beside) return true;
  }
  return false;
}

// Whether a request gets the logits of another token than its last. The last request of a pass may
// be a prompt that the next goes on with, and then needs none.
bool returns_other_token(const Matcher& matcher, Index value) {
  const StepValue& own = matcher.reference.values[value];
  if (own.contexts.empty()) return false;
  std::set<Index> claimed;
  for (const Index other : matcher.counterparts(value)) {
    const std::vector<Index>& contexts = matcher.candidate.values[other].contexts;
    claimed.insert(contexts.begin(), contexts.end() - 1);
  }
  return std::ranges::any_of(matcher.match_of(value).missing, [&](Index row) {
    return own.contexts[row] >= 0 && claimed.contains(own.contexts[row]);
  });
}

EndComparison describe_output(const Matcher& matcher, Index value) {
  const StepValue& own = matcher.reference.values[value];
  const Match& match = matcher.match_of(value);
  const auto& [a, b] = match.errors;
  const bool same_bits = match.difference <= kTwinLimit && a.bits == b.bits &&
                         std::abs(a.errors - b.errors) <= kLargestTwinNoise * a.errors;
  EndComparison comparison{
      .result = {tensor_name(matcher.reference, own), ResultKind::output, own.step + 1,
                 same_bits ? Verdict::identical : Verdict::rounding, match.difference, match.limit},
      .sources = {value},
      .limit_on_values = match.limit,
      .is_zero = typical_row(own.rows) == 0,
      .errors = {a.relative(), b.relative()},
      .overflowed = {a.overflowed, b.overflowed},
      .dtypes = {a.dtype, b.dtype}};
  if (!comparison.is_zero) comparison.result.tested = {match.limit, match.difference};
  if (a.bits == b.bits) comparison.shown_by_bits = kSeenInBits * unit_of(a.dtype);
  return comparison;
}

// What all calls on all ranks gave in one slot, in whatever shapes. Copies count once.
struct SlotTotal {
  double count = 0;
  Totals totals;

  [[nodiscard]] double difference(const SlotTotal& other) const {
    return std::max(std::abs(std::sqrt(other.totals.squares / totals.squares) - 1),
                    std::abs((other.totals.magnitudes / totals.magnitudes) - 1));
  }
};

SlotTotal total_in_slot(const StepGraph& graph, const StepValue& like, const std::string& module) {
  SlotTotal total;
  std::set<std::pair<Shape, float>> seen;
  for (const StepValue& each : graph.values) {
    if (each.step != like.step || each.role != like.role || each.slot != like.slot ||
        graph.module_of(each) != module)
      continue;
    const Totals own = each.totals();
    if (!seen.emplace(each.shape, own.squares + each.rows.front().scattered).second) continue;
    total.count += static_cast<double>(element_count(each.shape));
    total.totals.add(own);
  }
  return total;
}

class OutputTest {
 public:
  OutputTest(const MatchStatuses& statuses, Index step, bool has_trained, StepJudgement& judgement)
      : statuses_(statuses),
        matcher_(statuses.matcher()),
        graph_(matcher_.reference),
        step_(step),
        has_trained_(has_trained),
        judgement_(judgement) {}

  Ends run() {
    const auto passed_on = has_trained_ ? between_parts() : std::set<Index>{};
    for (Index number = 0; number < std::ssize(graph_.values); ++number) {
      const StepValue& outer = graph_.values[number];
      if (outer.step != step_ || graph_.calls[outer.call].parent >= 0 ||
          passed_on.contains(number) || (has_trained_ && outer.is_scalar()))
        continue;
      if (outer.role == grad_input) test_input_gradient(number);
      if (outer.role == output) test_output(number);
    }
    if (ends_.empty() && !has_trained_) {
      lacking_.insert(lacking_.end(), own_.begin(), own_.end());
    } else if (lacking_.empty() && unshared_logits_.first > widest_compared_) {
      lacking_.push_back(unshared_logits_.second);
    }
    if (!lacking_.empty()) judgement_.gaps.emplace_back(gap::UnmatchedOutputs{lacking_});
    if (is_in_other_order_) judgement_.gaps.emplace_back(gap::ResultsInOtherOrder{});
    if (!partial_.empty()) judgement_.gaps.emplace_back(gap::PartialOutputs{partial_});
    if (has_trained_ && !own_.empty() && step_ == 0)
      judgement_.remarks.emplace_back(remark::OtherOutputs{own_});
    return std::move(ends_);
  }

 private:
  // Where a script calls the model's parts itself, what one hands to the next is no end result.
  [[nodiscard]] std::set<Index> between_parts() const {
    std::set<Index> found;
    for (const StepValue& each : graph_.values) {
      if (each.step != step_ || graph_.calls[each.call].parent >= 0 ||
          (each.role != input && each.role != grad_output) || !graph_.has_twins)
        continue;
      for (const Index source : each.from.values) {
        const StepValue& earlier = graph_.values[source];
        if (earlier.is_backward() == each.is_backward() && !graph_.module_of(earlier).empty())
          found.insert(source);
      }
    }
    return found;
  }

  // Such as a loss or a count over a rank's own samples. It has their size on neither side.
  [[nodiscard]] bool is_of_own_share(Index value) const {
    const StepValue& own = graph_.values[value];
    const Shape batch = batch_shape(graph_, own.call);
    const auto leads = [&](std::size_t dim) {
      return dim < own.shape.size() && !batch.empty() && own.shape[dim] == batch.front();
    };
    return std::ranges::none_of(matcher_.counterparts(value), [&](Index other) {
      const StepValue& theirs = matcher_.candidate.values[other];
      if (own.is_scalar()) return had_same_input(graph_, own.call, matcher_.candidate, theirs.call);
      const Shape part = batch_shape(matcher_.candidate, theirs.call);
      return theirs.slot == own.slot &&
             (theirs.shape != own.shape || element_count(part) >= element_count(batch) ||
              (own.shape.size() > 1 && (leads(0) || leads(1))));
    });
  }

  // Adds the fault of a value that only the sum over the ranks has right.
  void test_partial_sum(Index value, EndComparison& comparison) {
    const Match& match = matcher_.match_of(value);
    const StepGraph& graph = matcher_.candidate;
    if (!match.is_partial || !match.has_all_rows() || graph_.values[value].is_scalar()) return;
    const StepValue& first = graph.values[match.summands.front()];
    if (first.is_declared_partial || first.rank == graph.values[match.summands.back()].rank) return;
    if (!graph.has_operators()) {
      partial_.push_back(comparison.result.name);
      return;
    }
    if (users_.empty()) users_ = graph.users();
    // A gradient may go on through the code before the model, and be reduced in any shape.
    const Index least = first.is_backward() ? 2 : element_count(first.shape);
    if (std::ranges::any_of(match.summands, [&](Index each) {
          return next_collective(graph, users_, graph.values[each].node, least);
        }))
      return;
    comparison.mismatch = {place_of(statuses_, value), value};
    comparison.mismatch->is_partial_sum = true;
    comparison.result.verdict = Verdict::defect;
    comparison.result.difference =
        size_of_fault(matcher_, value, all_rows(value), kSampledRows).value_or(1);
    comparison.mismatch->fault.difference = comparison.result.difference;
  }

  [[nodiscard]] std::vector<Index> all_rows(Index value) const {
    std::vector<Index> rows(graph_.values[value].rows.size());
    for (Index row = 0; Index& each : rows) each = row++;
    return rows;
  }

  void add_fault(Index value, bool is_reordered, EndComparison& comparison) const {
    comparison.mismatch = {fault_at(statuses_, value), value};
    comparison.mismatch->is_reordered = is_reordered;
    comparison.result.verdict = Verdict::defect;
    comparison.result.difference =
        comparison.mismatch->fault.difference.value_or(comparison.result.difference);
  }

  // While training, it has whatever factor the rank's loss has.
  void test_input_gradient(Index value) {
    const StepValue& own = graph_.values[value];
    const Match& match = matcher_.match_of(value);
    if (statuses_.of(value) == MatchStatus::unknown) {
      const bool is_lacking =
          matcher_.counterparts(value).empty() && matcher_.candidate_ran(own, input);
      (is_lacking || !has_trained_ ? lacking_ : own_).push_back(tensor_name(graph_, own));
      return;
    }
    EndComparison& comparison = ends_.emplace_back(describe_output(matcher_, value));
    const bool agrees =
        statuses_.of(value) == MatchStatus::agrees && (has_trained_ || match.has_factor(1));
    if (!agrees || (!match.is_uneven() && has_moved_rows(matcher_, value)))
      return add_fault(value, agrees, comparison);
    test_partial_sum(value, comparison);
  }

  // For a result with one number for each sample or token, whose rows no rank need have whole.
  // Returns whether that decided it.
  bool test_in_any_shape(Index value) {
    const StepValue& own = graph_.values[value];
    const std::string& module = graph_.module_of(own);
    const SlotTotal wanted = total_in_slot(graph_, own, module);
    const SlotTotal found = total_in_slot(matcher_.candidate, own, module);
    const Match& match = matcher_.match_of(value);
    const bool has_same_shape = std::ranges::any_of(matcher_.counterparts(value), [&](Index other) {
      return matcher_.candidate.values[other].shape == own.shape &&
             had_same_input(graph_, own.call, matcher_.candidate,
                            matcher_.candidate.values[other].call);
    });
    if (own.is_scalar() || has_same_shape || found.count == 0 || !(wanted.totals.squares > 0))
      return false;
    const double difference = wanted.difference(found);
    const bool agrees = difference <= match.limit && match.limit <= kLargestTwinNoise;
    // With noise, these sums prove little. But a row of one number per sample says nothing.
    if (!agrees && difference <= match.limit && own.shape.size() == 1) {
      lacking_.push_back(tensor_name(graph_, own));
      return true;
    }
    if (!agrees && (match.comparable || found.count != wanted.count || difference <= match.limit))
      return false;
    EndComparison& comparison = ends_.emplace_back(describe_output(matcher_, value));
    comparison.result.verdict = agrees ? Verdict::rounding : Verdict::defect;
    comparison.result.difference = difference;
    if (agrees) return true;
    comparison.mismatch = {place_of(statuses_, value), value};
    comparison.mismatch->fault.difference = difference;
    return true;
  }

  // Where local statistics are allowed, each rank evaluates with running ones of its own.
  [[nodiscard]] bool has_own_statistics(Index value) const {
    using Adjustment = std::pair<std::string, std::string>;
    if (std::ranges::count(graph_.launch.adjusted, "batch-norm", &Adjustment::first) == 0)
      return false;
    const Index pass = outermost_call(graph_, graph_.values[value].call);
    for (Index call = pass; call < std::ssize(graph_.calls) && outermost_call(graph_, call) == pass;
         ++call) {
      const NamedNumbers& settings = graph_.calls[call].settings;
      if (settings.contains("training") && settings.at("training") == 0) return true;
    }
    return false;
  }

  // The candidate's logits that are nowhere among the reference's. A token that it has twice may be
  // right only once.
  enum class StrayRows : std::uint8_t { none, of_no_known_token, of_its_tokens };
  [[nodiscard]] StrayRows stray_rows(Index value) const {
    const StepValue& own = graph_.values[value];
    StrayRows found = StrayRows::none;
    if (!graph_.has_contexts || own.logits.empty() || !matcher_.match_of(value).comparable)
      return found;
    const std::set<Index> contexts(own.contexts.begin(), own.contexts.end());
    for (const auto& [other, rows] : matcher_.unmatched_rows_of(value)) {
      const StepValue& theirs = matcher_.candidate.values[other];
      for (const Index row : theirs.slot == own.slot ? std::span(rows) : std::span<const Index>{}) {
        const Index context = theirs.contexts[row];
        if (context >= 0 && contexts.contains(context)) return StrayRows::of_its_tokens;
        if (context == StepValue::kSomeContext) found = StrayRows::of_no_known_token;
      }
    }
    return found;
  }

  void test_output(Index number) {
    const Index value = comparable_copy_of(matcher_, number);
    const Match& match = matcher_.match_of(value);
    const std::string name = tensor_name(graph_, graph_.values[number]);
    // An engine returns its logits, and for some of the tokens only.
    const bool is_extra = graph_.has_contexts && match.found == 0 && match.missing.empty();
    const Index width = graph_.values[number].width();
    if (!graph_.values[number].logits.empty() && (is_extra || !match.comparable))
      unshared_logits_ = std::max(unshared_logits_, {has_trained_ ? 0 : width, name});
    const StrayRows strays = stray_rows(value);
    if (strays == StrayRows::of_no_known_token && std::ranges::count(lacking_, name) == 0)
      lacking_.push_back(name);
    if (is_extra) return own_.push_back(name);
    if (graph_.has_contexts && match.missing.empty() && has_other_order(matcher_, value))
      is_in_other_order_ = true;
    const bool lacks_rows = !statuses_.missing_rows(value).empty();
    const bool is_own = is_of_own_share(value) || has_own_statistics(value);
    const bool has_wrong_copy =
        match.comparable && (statuses_.has_wrong_copy(value) || strays == StrayRows::of_its_tokens);
    const bool is_wrong =
        match.comparable &&
        (has_wrong_copy || (match.found > 0 && !match.has_factor(1)) ||
         (lacks_rows ? has_own_unmatched_rows(value) || returns_other_token(matcher_, value)
                     : match.missing.empty() && has_moved_rows(matcher_, value)));
    if ((!match.comparable || lacks_rows) && !is_own && test_in_any_shape(value)) return;
    // Gradients test what the ranks did compute, so they may return less while they train.
    if (!match.comparable || (lacks_rows && !is_wrong) || (is_own && (lacks_rows || is_wrong))) {
      const bool is_share = is_own && (match.comparable || graph_.values[value].is_scalar());
      (is_share || has_trained_ ? own_ : lacking_).push_back(name);
      return;
    }
    EndComparison& comparison = ends_.emplace_back(describe_output(matcher_, value));
    widest_compared_ = std::max(widest_compared_, width);
    if (is_wrong)
      return add_fault(value, !lacks_rows && match.has_factor(1) && !has_wrong_copy, comparison);
    if (!is_own) test_partial_sum(value, comparison);
  }

  [[nodiscard]] bool has_own_unmatched_rows(Index value) const {
    return std::ranges::any_of(matcher_.unmatched_rows_of(value), [&](const UnmatchedRows& each) {
      return !each.rows.empty() && (!has_trained_ || matcher_.candidate.values[each.value].slot ==
                                                         graph_.values[value].slot);
    });
  }

  static constexpr std::size_t kSampledRows = 64;
  const MatchStatuses& statuses_;
  const Matcher& matcher_;
  const StepGraph& graph_;
  Index step_;
  bool has_trained_;
  StepJudgement& judgement_;
  NodeLists users_;  // of the candidate's nodes
  Ends ends_;
  bool is_in_other_order_ = false;
  Index widest_compared_ = 0;
  // The widest, which no narrower result stands for.
  std::pair<Index, std::string> unshared_logits_;
  Strings lacking_;
  Strings partial_;
  Strings own_;  // that the ranks have in a form of their own, or not at all
};

}  // namespace

Ends compare_outputs(const MatchStatuses& statuses, Index step, bool has_trained,
                     StepJudgement& judgement) {
  return OutputTest(statuses, step, has_trained, judgement).run();
}

}  // namespace shardiff
