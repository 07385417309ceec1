#include <algorithm>
#include <cmath>

#include "../align/batches.hpp"
#include "../locate/locate.hpp"
#include "compare.hpp"
#include "shardiff/numeric/sums.hpp"
#include "shardiff/trace/limits.hpp"

namespace shardiff {
namespace {

constexpr std::size_t kListedSources = 3;

class RoundingAccountant {
 public:
  RoundingAccountant(const MatchStatuses& statuses, const Ends& ends)
      : matcher_(statuses.matcher()), graph_(matcher_.reference), statuses_(statuses), ends_(ends) {
    for (Index value = 0; value < std::ssize(graph_.values); ++value) {
      if (graph_.values[value].step == 0 && matcher_.match_of(value).found > 0 &&
          statuses.of(value) == MatchStatus::agrees)
        values_.push_back(value);
    }
  }

  RoundingAccount run() {
    account_.first_different = first_different();
    account_.sources = sources();
    compare_accuracy();
    suggest("loss", loss_error());
    // A choice that goes the other way changes whole rows, which these errors do not include.
    const auto has_ties = [](const StepGraph& graph) {
      return std::ranges::count(graph.events, StepEvent::Kind::near_tie, &StepEvent::kind) > 0;
    };
    if (has_ties(graph_) || has_ties(matcher_.candidate)) {
      account_.tolerances.clear();
      return account_;
    }
    suggest("outputs", output_error());
    if (ends_.front().result.kind == ResultKind::gradient) suggest("gradients", gradient_error());
    return account_;
  }

 private:
  void suggest(const char* what, double error) {
    const double tolerance = kStepToleranceMargin * error;
    if (!(tolerance > 0 && tolerance <= kGrossError)) return;
    const double digit = std::pow(10, std::floor(std::log10(tolerance)) - 1);
    account_.tolerances[what] = std::ceil(tolerance / digit) * digit;
  }

  // Also notes its place.
  [[nodiscard]] std::optional<std::string> first_different() {
    if (!graph_.has_errors || !matcher_.candidate.has_errors) return std::nullopt;
    const auto differs = [&](auto at) { return matcher_.match_of(*at).real_difference > 0; };
    for (auto at = values_.begin(); at != values_.end(); ++at) {
      // An input's gradient may leave in parts, which the capture itself adds up, without rounding.
      const bool may_be_sum = graph_.values[*at].role == StepValue::Role::grad_input;
      if (!differs(at) || (may_be_sum && (at + 1 == values_.end() || !differs(at + 1)))) continue;
      const StepValue& value = graph_.values[*at];
      if (may_be_sum || value.role == StepValue::Role::output)
        account_.first_place = {graph_.module_of(value), may_be_sum, false};
      return tensor_name(graph_, value);
    }
    const EndComparison* first = nullptr;
    const auto time_of = [](const EndComparison& end) {
      return end.sources.empty() ? 0 : std::ranges::max(end.sources);
    };
    for (const auto& end : ends_) {
      if (end.result.verdict == Verdict::rounding && (!first || time_of(end) < time_of(*first)))
        first = &end;
    }
    if (first == nullptr) return std::nullopt;
    if (first->result.kind == ResultKind::gradient)
      account_.first_place = {owner_of(first->result.name), true, true};
    return first->result.name + (first->result.kind == ResultKind::gradient ? ".grad" : "");
  }

  // Independent errors add in squares, so a module adds what its result has more than its sources.
  [[nodiscard]] std::vector<ErrorSource> sources() const {
    std::map<Index, double> errors;
    std::map<std::pair<std::string, bool>, double> added;
    double total = 0;
    for (Index value = 0; value < std::ssize(graph_.values); ++value) {
      const StepValue& own = graph_.values[value];
      if (own.step != 0) continue;
      double before = 0;
      for (const Index source : own.from.values) before = std::max(before, errors[source]);
      const bool is_known = std::ranges::binary_search(values_, value);
      errors[value] = is_known ? square(matcher_.match_of(value).errors[1].relative()) : before;
      if (errors[value] <= before) continue;
      std::string kind = without_numbers(shown_name(maker_of(statuses_, value)));
      std::ranges::replace(kind, '#', '*');
      added[{kind, own.is_backward()}] += errors[value] - before;
      total += errors[value] - before;
    }
    std::vector<ErrorSource> all;
    all.reserve(added.size());
    for (const auto& [key, squares] : added)
      all.push_back(
          {key.first, key.second ? StepPass::backward : StepPass::forward, squares / total});
    std::ranges::stable_sort(all, std::greater{}, &ErrorSource::share);
    all.resize(std::min(all.size(), kListedSources));
    return all;
  }

  [[nodiscard]] static bool is_all_noise(const EndComparison& end) {
    return end.is_zero ||
           kStepToleranceMargin * std::hypot(end.errors[0], end.errors[1]) > kGrossError;
  }

  // The median is not swayed by a gradient whose terms cancel.
  void compare_accuracy() {
    account_.measured_on = word_for(ends_.front().result.kind) + 's';
    for (const std::size_t side : {0U, 1U}) {
      std::vector<double> errors;
      for (const auto& end : ends_) {
        if (!end.is_zero) errors.push_back(end.errors[side]);
      }
      std::ranges::sort(errors);
      account_.errors[side] = errors.empty() ? 0 : errors[errors.size() / 2];
    }
    for (const std::size_t side : {0U, 1U}) {
      if (kMoreAccurate * account_.errors[side] < account_.errors[1 - side])
        account_.more_accurate = kSideNames[side];
    }
  }

  [[nodiscard]] double both_errors(Index value) const {
    const auto& errors = matcher_.match_of(value).errors;
    return std::hypot(errors[0].relative(), errors[1].relative());
  }

  // Of the model's outputs, or if the ranks have no such model, of the last module that they have.
  [[nodiscard]] double output_error() const {
    double outermost = 0;
    double last = 0;
    for (const Index value : values_) {
      const StepValue& own = graph_.values[value];
      if (own.role != StepValue::Role::output || own.width() == 1) continue;
      last = both_errors(value);
      if (graph_.calls[own.call].parent < 0) outermost = std::max(outermost, last);
    }
    return outermost > 0 ? outermost : last;
  }

  [[nodiscard]] double gradient_error() {
    double most = 0;
    for (const auto& end : ends_) {
      const double error = std::hypot(end.errors[0], end.errors[1]);
      if (!is_all_noise(end)) most = std::max(most, error);
      if (is_all_noise(end) && error > 0) account_.all_noise.push_back(end.result.name);
    }
    return 2 * account_.all_noise.size() < ends_.size() ? most : 0;
  }

  // One number's error may be small by luck. To first order it is the sum of each output's error
  // times its gradient, so its usual size follows from the sizes of those.
  [[nodiscard]] double loss_error() const {
    double observed = 0;
    double size = 0;
    for (const StepGraph* graph : {&matcher_.candidate, &graph_}) {
      double errors = 0;
      size = 0;
      for (const auto& loss : graph->losses) {
        if (loss.step != 0) continue;
        errors +=
            std::max(std::abs(loss.real - loss.twin), unit_of(loss.dtype) * std::abs(loss.twin));
        size += std::abs(loss.twin);
      }
      if (size > 0) observed = std::hypot(observed, errors / size);
    }
    return size > 0 ? std::max(observed, std::sqrt(loss_variance()) / size) : 0;
  }

  [[nodiscard]] double loss_variance() const {
    using enum StepValue::Role;
    std::map<std::pair<Index, std::string>, Index> outputs;
    std::map<Index, double> by_pass;  // a module and its last child may return the same tensor
    for (const Index value : values_) {
      const StepValue& own = graph_.values[value];
      if (own.role == output) outputs[{own.call, own.slot}] = value;
      const auto result = outputs.find({own.call, own.slot});
      if (own.role != grad_output || result == outputs.end() ||
          maker_of(statuses_, value).kind != Place::Kind::loss)
        continue;
      const auto rows = graph_.values[result->second].rows;
      double variance = 0;
      for (std::size_t row = 0; row < std::min(rows.size(), own.rows.size()); ++row)
        variance += own.rows[row].totals.squares * rows[row].totals.squares;
      double& most = by_pass[outermost_call(graph_, own.call)];
      most = std::max(
          most, variance * square(both_errors(result->second)) / static_cast<double>(own.width()));
    }
    double total = 0;
    for (const auto& entry : by_pass) total += entry.second;
    return total;
  }

  const Matcher& matcher_;
  const StepGraph& graph_;
  const MatchStatuses& statuses_;
  const Ends& ends_;
  std::vector<Index> values_;  // of the first step, that both sides have
  RoundingAccount account_;
};

}  // namespace

RoundingAccount account_for_rounding(const MatchStatuses& statuses, const Ends& ends) {
  return RoundingAccountant(statuses, ends).run();
}

}  // namespace shardiff
