#include "first_fault.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "place.hpp"
#include "shardiff/judge/thresholds.hpp"
#include "shardiff/numeric/progress.hpp"

namespace shardiff {
namespace {

std::string common_module(std::string a, const std::string& b) {
  while (!a.empty() && b != a && !b.starts_with(a + '.')) a = owner_of(a);
  return a;
}

std::string event_place(const StepEvent& event) {
  return event.module ? "in " + shown_name(*event.module) : "outside the model";
}

class FaultSearch {
 public:
  FaultSearch(const Matcher& matcher, const Standings& standings,
              const std::vector<EndComparison>& ends, Index step)
      : matcher_(matcher), values_(matcher.reference.values), standings_(standings), step_(step) {
    std::vector<Index> right;
    for (const auto& end : ends) {
      const bool is_wrong = end.fault && !end.is_right_unclipped;
      if (is_wrong) wrong_.push_back(&end);
      if (!end.is_zero || is_wrong) telling_ += 1;
      if (is_wrong || !end.is_zero) {
        auto& sources = is_wrong ? wrong_sources_ : right;
        sources.insert(sources.end(), end.from.values.begin(), end.from.values.end());
      }
      is_noisy_ = is_noisy_ || (!end.is_zero && end.result.limit > kLargestTwinNoise);
      is_coarse_ = is_coarse_ || (!end.is_zero && end.result.limit > kCoarseNoise);
    }
    // Without twins there is no graph, only the order of execution.
    if (matcher.reference.has_twins)
      feeds_right_ = ancestors_of(matcher.reference, right, [](Index) { return true; });
    for (Index value = 0; value < std::ssize(values_); ++value) {
      if (values_[value].step != step) continue;
      in_step_.insert(value);
      for (const Index source : values_[value].from.values) {
        if (values_[source].is_backward() == values_[value].is_backward())
          successors_[source].push_back(value);
      }
      if (matcher.match_of(value).has_all_rows()) understood_.insert(kind_of(value));
    }
  }

  [[nodiscard]] Culprit run() const {
    // A gradient that agrees may carry on a wrong factor from before it, so the search goes on.
    const auto suspects =
        is_noisy_ ? in_step_ : ancestors_of(matcher_.reference, wrong_sources_, [&](Index v) {
          return values_[v].is_backward() || standings_.of(v) != Standing::agrees;
        });
    const auto first = first_guilty(suspects);
    if (first == suspects.end()) return blame_end_result();
    Culprit culprit{fault_at(matcher_, standings_, *first), doubt_about(*first)};
    culprit.value = *first;
    if (!values_[*first].is_backward()) culprit.call = values_[*first].call;
    const bool was_reduced = std::ranges::any_of(matcher_.counterparts(*first), [&](Index other) {
      const Steps& steps = matcher_.candidate;
      return steps.event_in(steps.values[other].from, StepEvent::Kind::collective) != nullptr;
    });
    if (!was_reduced && standings_.of(*first) == Standing::differs)
      blame_partial_sums(values_[*first].from, values_[*first].is_backward(), culprit);
    if (!culprit.doubt) culprit.doubt = attention_doubt(culprit.fault);
    return culprit;
  }

 private:
  using Kind = std::tuple<std::string, StepValue::Role, std::string>;
  [[nodiscard]] Kind kind_of(Index value) const {
    return {without_numbers(matcher_.reference.module_of(values_[value])), values_[value].role,
            values_[value].slot};
  }

  [[nodiscard]] std::set<Index>::const_iterator first_guilty(
      const std::set<Index>& suspects) const {
    const Progress progress;
    Index done = 0;
    return std::ranges::find_if(suspects, [&](Index value) {
      progress.update("looking for the first fault: tensor", done++, std::ssize(suspects));
      return is_guilty(value);
    });
  }

  // A value may only seem wrong, because the ranks hold it in a way that cannot be put together.
  // What is computed from it then agrees.
  [[nodiscard]] bool is_guilty(Index value) const {
    const Standing standing = standings_.of(value);
    if (standing == Standing::unknown || standing == Standing::agrees) return false;
    const bool is_understood =
        matcher_.match_of(value).found > 0 || understood_.contains(kind_of(value));
    const bool is_backward = values_[value].is_backward();
    if (is_backward && feeds_right_.contains(value) &&
        (standing != Standing::differs || !is_understood))
      return false;
    if (standing == Standing::absent || (standing == Standing::rescaled && is_backward))
      return true;
    if (!matcher_.reference.has_twins) return is_understood || !recovers(value);
    if (is_noisy_ && is_understood) return true;
    std::array<Index, 2> counts{};
    count_successors(value, counts, 0);
    const auto [agreeing, others] = counts;
    return agreeing == 0 || (is_understood && others > 0);
  }

  // Past those that cannot be compared, and those that are the same tensor in another slot.
  void count_successors(Index value, std::array<Index, 2>& counts, int depth) const {
    constexpr int kDeepest = 6;
    const auto found = successors_.find(value);
    if (found == successors_.end() || depth > kDeepest) return;
    for (const Index next : found->second) {
      const Standing standing = standings_.of(next);
      const bool is_same = values_[next].rows.data() == values_[value].rows.data();
      if (standing == Standing::unknown || (is_same && standing != Standing::agrees)) {
        count_successors(next, counts, depth + 1);
      } else {
        ++counts[standing == Standing::agrees ? 0 : 1];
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
      balance += standings_.of(next) == Standing::agrees ? 1 : 0;
      balance -= standings_.of(next) == Standing::differs ? 1 : 0;
    }
    return balance > 0;
  }

  // A partial sum passes for right, until something uses it as if it were the whole.
  void blame_partial_sums(const Ancestry& from, bool backward, Culprit& culprit) const {
    StepFault& fault = culprit.fault;
    const auto is_partial = [&](Index v) {
      return values_[v].is_backward() == backward && matcher_.match_of(v).is_partial &&
             matcher_.match_of(v).has_all_rows();
    };
    std::vector<Index> origins;
    for (const Index value : ancestors_of(matcher_.reference, from.values, is_partial)) {
      if (is_partial(value) && std::ranges::none_of(values_[value].from.values, is_partial))
        origins.push_back(value);
    }
    if (origins.empty()) return;
    culprit.partial_sum = origins.front();
    fault = {place_of(matcher_, standings_, origins.front()),
             Finding{Cause::missing_reduction,
                     fmt::format("the ranks' values add up to the reference's, but each rank's is "
                                 "used as it is, for {}",
                                 fault.place.tensor)}};
    for (const Index origin : origins)
      fault.place.module =
          common_module(fault.place.module, maker_of(matcher_, standings_, origin));
    fault.place.module = shown_name(fault.place.module);
  }

  [[nodiscard]] Culprit blame_end_result() const {
    // Of a backward pass, the one that is computed first.
    const EndComparison& first = **std::ranges::min_element(wrong_, {}, [](const auto* end) {
      const auto& sources = end->from.values;
      return sources.empty() ? std::numeric_limits<Index>::max() : std::ranges::max(sources);
    });
    Culprit culprit{first.fault.value_or(StepFault{})};
    culprit.end = &first;
    FaultPlace& place = culprit.fault.place;
    const bool all_alike =
        place.factor && std::ssize(wrong_) == telling_ && telling_ > 1 &&
        std::ranges::all_of(wrong_, [&](const auto* end) {
          const auto factor = end->fault->place.factor;
          return end->is_zero || (factor && std::abs((*factor / *place.factor) - 1) <=
                                                4 * (end->result.limit + first.result.limit));
        });
    if (all_alike && first.result.kind == "gradient") {
      place.module = "loss";
      place.observation =
          "Every gradient has this factor, so it is in the loss, or in how the ranks' gradients "
          "are averaged.";
    } else if (!first.had_collective && first.result.kind == "gradient" && !place.factor) {
      blame_partial_sums(first.from, true, culprit);
    }
    if (first.is_random || !graph_shows_events())
      culprit.doubt = random_doubt(first_event(StepEvent::Kind::random));
    if (!culprit.doubt && is_coarse_ && !culprit.fault.cause) culprit.doubt = choice_doubt();
    if (!culprit.doubt) culprit.doubt = attention_doubt(culprit.fault);
    return culprit;
  }

  [[nodiscard]] bool graph_shows_events() const {
    return matcher_.reference.has_twins && matcher_.candidate.has_twins;
  }

  [[nodiscard]] const StepEvent* first_event(StepEvent::Kind kind) const {
    for (const Steps* steps : {&matcher_.reference, &matcher_.candidate}) {
      for (const auto& event : steps->events) {
        if (event.kind == kind && event.step <= step_) return &event;
      }
    }
    return nullptr;
  }

  [[nodiscard]] static std::optional<Missing> random_doubt(const StepEvent* event) {
    if (event == nullptr) return std::nullopt;
    return Missing{fmt::format("The runs part where random numbers are drawn, {}, as for dropout",
                               event_place(*event)),
                   "Sharded and unsharded runs draw different masks. Set every dropout to 0, or "
                   "call model.eval(), on both sides."};
  }

  [[nodiscard]] std::optional<Missing> choice_doubt() const {
    const StepEvent* event = first_event(StepEvent::Kind::choice);
    if (event == nullptr) event = first_event(StepEvent::Kind::near_tie);
    if (event == nullptr || !event->module) return std::nullopt;
    return Missing{fmt::format("The runs part in a few tokens, and rounding may have changed a "
                               "choice ({} {})",
                               event->what, event_place(*event)),
                   "Capture with fp64 twins, and switch off any custom kernel before that choice. "
                   "Or run both sides in fp32."};
  }

  // Without its twins, a correct fused kernel's gradients can look like a fault.
  [[nodiscard]] std::optional<Missing> attention_doubt(const StepFault& fault) const {
    const auto is_there = [&](const StepEvent& event) {
      return event.kind == StepEvent::Kind::fused_attention && event.module &&
             (fault.place.module + '.').starts_with(shown_name(*event.module) + '.');
    };
    const bool is_small = is_coarse_ || fault.place.difference.value_or(1) < kCoarseNoise;
    if (!is_small || fault.cause || fault.place.pass != "backward" || graph_shows_events() ||
        (std::ranges::none_of(matcher_.reference.events, is_there) &&
         std::ranges::none_of(matcher_.candidate.events, is_there)))
      return std::nullopt;
    return Missing{fmt::format("The runs part at {}, where a fused attention kernel can "
                               "be that far off and still correct",
                               fault.place.tensor),
                   "Capture with fp64 twins: leave out --no-shadow or shadow=False."};
  }

  [[nodiscard]] std::optional<Missing> doubt_about(Index value) const {
    const StepEvent* random = graph_shows_events() ? nullptr : first_event(StepEvent::Kind::random);
    // A mask may have been drawn inside a module that has no counterpart.
    for (const Index v : ancestors_of(matcher_.reference, {value}, [&](Index each) {
           return each == value || standings_.of(each) == Standing::unknown;
         })) {
      if (random == nullptr && (v == value || standings_.of(v) == Standing::unknown))
        random = matcher_.event_before(v, StepEvent::Kind::random);
    }
    const bool weighs_tokens =
        values_[value].is_backward() && standings_.of(value) == Standing::rescaled;
    if (random != nullptr && !weighs_tokens) return random_doubt(random);
    const Match& match = matcher_.match_of(value);
    const auto spoilt = static_cast<double>(match.missing.size());
    const double share = std::min(kRowGrowth * match.limit, kMostSpoiltRows);
    const bool few_rows =
        standings_.of(value) == Standing::differs &&
        spoilt <= std::max(2.0, share * (spoilt + static_cast<double>(match.found)));
    return match.limit > kLargestTwinNoise && few_rows ? choice_doubt() : std::nullopt;
  }

  const Matcher& matcher_;
  const std::vector<StepValue>& values_;
  const Standings& standings_;
  Index step_;
  std::vector<const EndComparison*> wrong_;
  std::vector<Index> wrong_sources_;
  Index telling_ = 0;
  bool is_noisy_ = false;
  bool is_coarse_ = false;
  std::set<Index> in_step_;
  std::set<Index> feeds_right_;
  std::set<Kind> understood_;  // some layer's value of this kind was found whole
  std::map<Index, std::vector<Index>> successors_;
};

}  // namespace

std::set<Index> ancestors_of(const Steps& steps, std::vector<Index> sources,
                             const std::function<bool(Index)>& passes) {
  std::set<Index> found;
  while (!sources.empty()) {
    const Index value = sources.back();
    sources.pop_back();
    if (!found.insert(value).second || !passes(value)) continue;
    const auto& earlier = steps.values[value].from.values;
    sources.insert(sources.end(), earlier.begin(), earlier.end());
  }
  return found;
}

Culprit find_first_fault(const Matcher& matcher, const Standings& standings,
                         const std::vector<EndComparison>& ends, Index step) {
  return FaultSearch(matcher, standings, ends, step).run();
}

}  // namespace shardiff
