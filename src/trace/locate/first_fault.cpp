#include <algorithm>

#include "locate.hpp"
#include "shardiff/numeric/progress.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

std::string common_module(std::string a, const std::string& b) {
  while (!is_inside(b, a)) a = owner_of(a);
  return a;
}

Culprit::Stage stage_of(const StepValue& value) {
  return value.is_backward() ? Culprit::Stage::backward : Culprit::Stage::forward;
}

class FaultSearch {
 public:
  FaultSearch(const MatchStatuses& statuses, const Ends& ends, Index step)
      : matcher_(statuses.matcher()),
        values_(matcher_.reference.values),
        statuses_(statuses),
        step_(step) {
    std::vector<Index> right;
    for (const auto& end : ends) {
      const bool is_wrong = end.is_wrong() && !end.is_right_unclipped;
      if (is_wrong) wrong_.push_back(&end);
      if (!end.is_zero || is_wrong) informative_count_ += 1;
      if (is_wrong || !end.is_zero) {
        auto& sources = is_wrong ? wrong_sources_ : right;
        sources.insert(sources.end(), end.sources.begin(), end.sources.end());
      }
      is_noisy_ = is_noisy_ || (!end.is_zero && end.result.limit > kLargestTwinNoise);
      is_coarse_ = is_coarse_ || (!end.is_zero && end.result.limit > kCoarseNoise);
    }
    // A bias's gradient can be right although the weight's beside it is not, since errors cancel.
    const std::set<Index> doubtful(wrong_sources_.begin(), wrong_sources_.end());
    std::erase_if(right, [&](Index value) { return doubtful.contains(value); });
    // Without twins there is no graph, only the order of execution.
    if (matcher_.reference.has_twins)
      feeds_right_ = ancestors_of(matcher_.reference, right, [](Index) { return true; });
    for (Index value = 0; value < std::ssize(values_); ++value) {
      if (values_[value].step != step) continue;
      in_step_.insert(value);
      for (const Index source : values_[value].from.values) {
        if (values_[source].is_backward() == values_[value].is_backward())
          successors_[source].push_back(value);
      }
      if (matcher_.match_of(value).has_all_rows()) matched_kinds_.insert(kind_of(value));
    }
  }

  [[nodiscard]] Culprit run() const {
    // A gradient that agrees may carry on a wrong factor from before it, so the search goes on.
    const auto suspects =
        is_noisy_ ? in_step_ : ancestors_of(matcher_.reference, wrong_sources_, [&](Index v) {
          return values_[v].is_backward() || statuses_.of(v) != MatchStatus::agrees;
        });
    const auto guilty = first_guilty(suspects, false);
    if (!guilty) return blame_end_result();
    Index first = *guilty;
    // A gradient that is right but for extra rows may lie beside a later call's wrong ones.
    if (values_[first].is_backward() && matcher_.match_of(first).missing.empty() &&
        statuses_.of(first) == MatchStatus::differs)
      first = first_guilty(suspects, true).value_or(first);
    const StepValue& own = values_[first];
    Culprit culprit{.stage = stage_of(own),
                    .fault = fault_at(statuses_, first),
                    .value = first,
                    .doubt = doubt_about(first)};
    if (!own.is_backward()) culprit.call = own.call;
    if (statuses_.of(first) == MatchStatus::differs)
      blame_partial_sums(unreduced_sources(first), own.is_backward(), culprit);
    if (!culprit.doubt) culprit.doubt = attention_doubt(culprit);
    culprit.has_pattern = has_pattern(culprit);
    return culprit;
  }

 private:
  using Kind = std::tuple<std::string, StepValue::Role, std::string>;
  [[nodiscard]] Kind kind_of(Index value) const {
    return {without_numbers(matcher_.reference.module_of(values_[value])), values_[value].role,
            values_[value].slot};
  }

  [[nodiscard]] std::optional<Index> first_guilty(const std::set<Index>& suspects,
                                                  bool only_forward) const {
    const Progress progress;
    for (Index done = 0; const Index value : suspects) {
      progress.update("looking for the first fault: tensor", done++, std::ssize(suspects));
      if (!(only_forward && values_[value].is_backward()) && is_guilty(value)) return value;
    }
    return std::nullopt;
  }

  // A value may only seem wrong, because the ranks hold it in a way that cannot be put together.
  // What is computed from it then agrees.
  [[nodiscard]] bool is_guilty(Index value) const {
    const MatchStatus status = statuses_.of(value);
    if (status == MatchStatus::unknown || status == MatchStatus::agrees) return false;
    const bool is_matchable =
        matcher_.match_of(value).found > 0 || matched_kinds_.contains(kind_of(value));
    const bool is_backward = values_[value].is_backward();
    if (is_backward && feeds_right_.contains(value) &&
        (status != MatchStatus::differs || !is_matchable))
      return false;
    if (status == MatchStatus::absent || (status == MatchStatus::rescaled && is_backward))
      return true;
    if (!matcher_.reference.has_twins) return is_matchable || !recovers(value);
    // Another implementation's tensor may only be near the one that it was paired with.
    const bool is_sure = is_matchable && !matcher_.reference.is_other_implementation;
    if (is_noisy_ && is_sure) return true;
    std::array<Index, 2> counts{};
    count_successors(value, counts, 0);
    const auto [agreeing, others] = counts;
    return agreeing == 0 || (is_sure && others > 0);
  }

  // Past those that cannot be compared, and those that are the same tensor in another slot.
  void count_successors(Index value, std::array<Index, 2>& counts, int depth) const {
    constexpr int kDeepest = 6;
    const auto found = successors_.find(value);
    if (found == successors_.end() || depth > kDeepest) return;
    for (const Index next : found->second) {
      const MatchStatus status = statuses_.of(next);
      const bool is_same = values_[next].rows.data() == values_[value].rows.data();
      if (status == MatchStatus::unknown || (is_same && status != MatchStatus::agrees)) {
        count_successors(next, counts, depth + 1);
      } else {
        ++counts[status == MatchStatus::agrees ? 0 : 1];
      }
    }
  }

  // Whether most of the next few results agree.
  [[nodiscard]] bool recovers(Index value) const {
    constexpr Index kLookAhead = 12;
    Index balance = 0;
    for (Index next = value + 1; next <= value + kLookAhead && next < std::ssize(values_); ++next) {
      const auto role = values_[next].role;
      if (role != StepValue::Role::output && role != StepValue::Role::grad_input) continue;
      balance += statuses_.of(next) == MatchStatus::agrees ? 1 : 0;
      balance -= statuses_.of(next) == MatchStatus::differs ? 1 : 0;
    }
    return balance > 0;
  }

  // The values just before it that the ranks use with no collective in between.
  [[nodiscard]] std::vector<Index> unreduced_sources(Index value) const {
    std::vector<Index> sources = values_[value].from.values;
    if (!matcher_.follows_collective(value, kCandidate)) return sources;
    const StepGraph& graph = matcher_.candidate;
    std::vector<Index> nodes;
    for (const Index other : matcher_.counterparts(value))
      nodes.push_back(graph.values[other].node);
    const auto local = graph.has_operators() ? local_sources(graph, nodes) : std::set<Index>{};
    std::erase_if(sources, [&](Index source) {
      return std::ranges::none_of(matcher_.match_of(source).summands,
                                  [&](Index each) { return local.contains(each); });
    });
    return sources;
  }

  // A partial sum passes for right, until something uses it as if it were the whole.
  void blame_partial_sums(const std::vector<Index>& sources, bool backward,
                          Culprit& culprit) const {
    StepFault& fault = culprit.fault;
    const auto is_partial = [&](Index v) {
      return values_[v].is_backward() == backward && matcher_.match_of(v).is_partial &&
             matcher_.match_of(v).has_all_rows();
    };
    std::vector<Index> origins;
    for (const Index value : ancestors_of(matcher_.reference, sources, is_partial)) {
      if (is_partial(value) && std::ranges::none_of(values_[value].from.values, is_partial))
        origins.push_back(value);
    }
    if (origins.empty()) return;
    culprit.partial_sum = origins.front();
    culprit.used_for = fault.tensor;
    fault = place_of(statuses_, origins.front());
    for (const Index origin : origins) {
      const Place other = maker_of(statuses_, origin);
      if (other != fault.place)
        fault.place = in_module(common_module(fault.place.module, other.module));
    }
  }

  [[nodiscard]] Culprit blame_end_result() const {
    // Of a backward pass, the one that is computed first.
    const EndComparison& first = **std::ranges::min_element(wrong_, {}, [](const auto* end) {
      const auto& sources = end->sources;
      return sources.empty() ? std::numeric_limits<Index>::max() : std::ranges::max(sources);
    });
    const Mismatch mismatch = first.mismatch.value_or(Mismatch{});
    Culprit culprit{mismatch.value ? stage_of(values_[*mismatch.value]) : Culprit::Stage::gradient,
                    mismatch.fault, mismatch.value, &first};
    if (mismatch.is_partial_sum && mismatch.value) {
      blame_partial_sums({*mismatch.value}, values_[*mismatch.value].is_backward(), culprit);
      culprit.used_for.clear();
      culprit.has_pattern = true;
      culprit.fault.difference = mismatch.fault.difference;
      return culprit;
    }
    const auto common = mismatch.fault.factor;
    const bool all_alike =
        common && std::ssize(wrong_) == informative_count_ && informative_count_ > 1 &&
        std::ranges::all_of(wrong_, [&](const auto* end) {
          const auto factor = end->mismatch->fault.factor;
          return end->is_zero || (factor && std::abs((*factor / *common) - 1) <=
                                                4 * (end->result.limit + first.result.limit));
        });
    if (all_alike && !mismatch.value) {
      culprit.fault.place = {Place::Kind::loss};
      culprit.fault.observation = seen::CommonFactor{};
    } else if (!first.had_collective && !mismatch.value && !common) {
      blame_partial_sums(first.sources, true, culprit);
    }
    if (first.is_random || !matcher_.has_twins())
      culprit.doubt = random_doubt(first_event(StepEvent::Kind::random));
    if (!culprit.doubt && is_coarse_ && !has_pattern(culprit)) culprit.doubt = choice_doubt();
    if (!culprit.doubt) culprit.doubt = attention_doubt(culprit);
    culprit.has_pattern = has_pattern(culprit);
    return culprit;
  }

  // Noise leaves none of these.
  [[nodiscard]] bool has_pattern(const Culprit& culprit) const {
    if (culprit.partial_sum || culprit.fault.factor) return true;
    const Mismatch* end = culprit.mismatch();
    if (end && (end->is_absent || end->is_non_finite || end->is_reordered || end->replicas_differ))
      return true;
    const MatchStatus status = culprit.value ? statuses_.of(*culprit.value) : MatchStatus::unknown;
    return status == MatchStatus::absent ||
           (status == MatchStatus::rescaled && culprit.fault.place.kind == Place::Kind::loss);
  }

  [[nodiscard]] const StepEvent* first_event(StepEvent::Kind kind) const {
    for (const StepGraph* graph : {&matcher_.reference, &matcher_.candidate}) {
      for (const auto& event : graph->events) {
        if (event.kind == kind && event.step <= step_) return &event;
      }
    }
    return nullptr;
  }

  [[nodiscard]] static std::optional<gap::Any> random_doubt(const StepEvent* event) {
    if (event == nullptr) return std::nullopt;
    return gap::RandomNumbers{event->module};
  }

  [[nodiscard]] std::optional<gap::Any> choice_doubt() const {
    const StepEvent* event = first_event(StepEvent::Kind::choice);
    if (event == nullptr) event = first_event(StepEvent::Kind::near_tie);
    if (event == nullptr || !event->module) return std::nullopt;
    return gap::ChangedChoice{event->what, *event->module};
  }

  // Without its twins, a correct fused kernel's gradients can look like a fault.
  [[nodiscard]] std::optional<gap::Any> attention_doubt(const Culprit& culprit) const {
    const StepFault& fault = culprit.fault;
    const auto is_there = [&](const StepEvent& event) {
      return event.kind == StepEvent::Kind::fused_attention && event.module &&
             fault.place.kind == Place::Kind::module &&
             is_inside(fault.place.module, *event.module);
    };
    const bool is_small = is_coarse_ || fault.difference.value_or(1) < kCoarseNoise;
    if (!is_small || has_pattern(culprit) || fault.pass != StepPass::backward ||
        matcher_.has_twins() ||
        (std::ranges::none_of(matcher_.reference.events, is_there) &&
         std::ranges::none_of(matcher_.candidate.events, is_there)))
      return std::nullopt;
    return gap::FusedAttention{fault.tensor};
  }

  [[nodiscard]] std::optional<gap::Any> doubt_about(Index value) const {
    const StepEvent* random = matcher_.has_twins() ? nullptr : first_event(StepEvent::Kind::random);
    // A mask may have been drawn inside a module that has no counterpart.
    for (const Index v : ancestors_of(matcher_.reference, {value}, [&](Index each) {
           return each == value || statuses_.of(each) == MatchStatus::unknown;
         })) {
      if (random == nullptr && (v == value || statuses_.of(v) == MatchStatus::unknown))
        random = matcher_.event_before(v, StepEvent::Kind::random);
    }
    const bool weighs_tokens =
        values_[value].is_backward() && statuses_.of(value) == MatchStatus::rescaled;
    if (random != nullptr && !weighs_tokens) return random_doubt(random);
    const Match& match = matcher_.match_of(value);
    const auto unmatched = static_cast<double>(match.missing.size());
    const double share = std::min(kRowGrowth * match.limit, kMostChangedRows);
    const bool few_rows =
        statuses_.of(value) == MatchStatus::differs &&
        (values_[value].is_backward() || match.has_factor(1)) &&
        unmatched <= std::max(2.0, share * (unmatched + static_cast<double>(match.found)));
    return match.limit > kLargestTwinNoise && few_rows ? choice_doubt() : std::nullopt;
  }

  const Matcher& matcher_;
  const std::vector<StepValue>& values_;
  const MatchStatuses& statuses_;
  Index step_;
  std::vector<const EndComparison*> wrong_;
  std::vector<Index> wrong_sources_;
  Index informative_count_ = 0;
  bool is_noisy_ = false;
  bool is_coarse_ = false;
  std::set<Index> in_step_;
  std::set<Index> feeds_right_;
  std::set<Kind> matched_kinds_;  // some layer's value of this kind was found whole
  std::map<Index, std::vector<Index>> successors_;
};

}  // namespace

Culprit find_first_fault(const MatchStatuses& statuses, const Ends& ends, Index step) {
  return FaultSearch(statuses, ends, step).run();
}

}  // namespace shardiff
